import contextlib
import os
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static import process_group
from paddle.distributed.fleet.layers.mpu import mp_ops
from probing import HALVES, Probes, array, dtype_of, normal, tensor

probes = Probes()
DTYPES = [*HALVES, "float32", "float64", "int32", "int64"]
RANK, SIZE = dist.get_rank(), dist.get_world_size()
NEXT, PREVIOUS, ROOT = (RANK + 1) % SIZE, (RANK - 1) % SIZE, 1
LARGE = 1 << 20
MESH = dist.ProcessMesh(list(range(SIZE)))
WHOLE, ROWS, COLUMNS, PARTIAL = dist.Replicate(), dist.Shard(0), dist.Shard(1), dist.Partial()


def mine(dtype):
    return tensor(normal((8, 12), RANK) * 4, dtype)


def described(x):
    return dtype_of(x), array(x)


@probes.add(DTYPES)
def given(dtype):
    return described(mine(dtype))


@probes.add(["SUM", "MAX", "MIN", "PROD", "AVG"], DTYPES)
def all_reduce(op, dtype):
    x = mine(dtype)
    dist.all_reduce(x, getattr(dist.ReduceOp, op))
    return described(x)


@probes.add(DTYPES)
def reduce(dtype):
    x = mine(dtype)
    dist.reduce(x, ROOT)
    return described(x)


@probes.add(DTYPES)
def reduce_scatter(dtype):
    out = paddle.empty([8 // SIZE, 12], dtype)
    dist.reduce_scatter(out, mine(dtype).split(SIZE))
    return described(out)


@probes.add(["identity", "split", "concat"], DTYPES)
def fleet_op(name, dtype):
    return described(getattr(mp_ops, f"_c_{name}")(mine(dtype), dist.get_group(0)))


@probes.add(DTYPES)
def broadcast(dtype):
    x = mine(dtype)
    dist.broadcast(x, ROOT)
    return described(x)


@probes.add(DTYPES)
def all_gather(dtype):
    parts = []
    dist.all_gather(parts, mine(dtype))
    return described(paddle.concat(parts))


@probes.add(DTYPES)
def gather(dtype):
    parts = []
    dist.gather(mine(dtype), parts, ROOT)
    return described(paddle.concat(parts) if RANK == ROOT else mine(dtype))


@probes.add(DTYPES)
def scatter(dtype):
    out = paddle.empty([8 // SIZE, 12], dtype)
    dist.scatter(out, mine(dtype).split(SIZE), ROOT)
    return described(out)


@probes.add(DTYPES)
def all_to_all(dtype):
    parts = []
    dist.alltoall(parts, mine(dtype).split(SIZE))
    return described(paddle.concat(parts))


@probes.add(DTYPES)
def uneven_all_to_all(dtype):
    """Rank r gets r rows from everyone."""
    out, sizes = paddle.empty([RANK * SIZE, 12], dtype), list(range(SIZE))
    dist.alltoall_single(out, mine(dtype)[: sum(sizes)], sizes, [RANK] * SIZE)
    return described(out)


@probes.add(DTYPES)
def send_first(dtype):
    out = paddle.empty([8, 12], dtype)
    dist.send(mine(dtype), NEXT)
    dist.recv(out, PREVIOUS)
    return described(out)


@probes.add(DTYPES)
def receive_first_in_a_batch(dtype):
    out = paddle.empty([8, 12], dtype)
    ops = [dist.P2POp(dist.irecv, out, PREVIOUS), dist.P2POp(dist.isend, mine(dtype), NEXT)]
    dist.batch_isend_irecv(ops).pop().wait()  # as the pipeline schedules do
    return described(out)


@probes.add(DTYPES)
def send_in_parts(dtype):
    """Each rank receives its own part from the rank before it, and then gathers the others."""
    out, group = paddle.empty([8, 12], dtype), dist.get_group(0).process_group
    group.send_partial_on_calc_stream(mine(dtype), NEXT, SIZE, NEXT)
    group.recv_partial(out, PREVIOUS, SIZE, RANK, False).wait()
    group.all_gather_partial_on_calc_stream(out, out, SIZE, RANK)
    return described(out)


@probes.add(DTYPES)
def on_calc_stream(dtype):
    x = mine(dtype)
    dist.stream.all_reduce(x, use_calc_stream=True)
    return described(x)


PLACEMENTS = {"whole": WHOLE, "rows": ROWS, "columns": COLUMNS, "partial": PARTIAL}


@probes.add(
    ["partial-whole", "partial-rows", "rows-whole", "rows-columns", "whole-columns"], DTYPES
)
def reshard(change, dtype):
    start, end = (PLACEMENTS[name] for name in change.split("-"))
    x = dist.auto_parallel.api.dtensor_from_local(mine(dtype), MESH, [start])
    return described(dist.reshard(x, MESH, [end]))


@probes.add(DTYPES)
def reshard_to_next_stage(dtype):
    first, last = (dist.ProcessMesh([rank]) for rank in (0, SIZE - 1))
    moved = dist.reshard(dist.shard_tensor(mine(dtype), first, [WHOLE]), last, [WHOLE])
    return described(moved) if RANK == SIZE - 1 else [dtype_of(moved), moved._is_initialized()]


@probes.add()
def reshard_to_a_late_rank():
    """Whether the receiver had come by the time that the sender went on."""
    first, last = (dist.ProcessMesh([rank]) for rank in (0, SIZE - 1))
    x, came = dist.shard_tensor(mine("float16"), first, [WHOLE]), probes.folder / "came"
    dist.barrier()
    if RANK == SIZE - 1:
        time.sleep(0.1)
        came.touch()
    dist.reshard(x, last, [WHOLE])
    return came.exists()


@probes.add()
def many_and_large_sends():
    """More than a socket holds, in small and large messages, each way before any recv."""
    sizes = [1, 0, 300_000, *[5] * 30, 65_536]
    for number, size in enumerate(sizes):
        x = paddle.full([size], 100 * RANK + number, "int32")
        dist.isend(x, NEXT)
        x.zero_()
    dist.all_reduce(paddle.ones([1]))
    outs = [paddle.empty([size], "int32") for size in sizes]
    for task in reversed([dist.irecv(out, PREVIOUS) for out in outs]):
        task.wait()
    return [np.unique(out.numpy()).tolist() for out in outs]


@probes.add(["small", "large"])
def send_to_a_late_rank(size):
    """Whether the receiver had come by the time that the sender went on."""
    x, came = paddle.zeros([LARGE if size == "large" else 1]), probes.folder / f"came-{size}"
    dist.barrier()
    if RANK == 0:
        dist.send(x, 1)
    had_come = came.exists()
    if size == "small":
        dist.barrier()
    if RANK == 1:
        time.sleep(0.1)
        came.touch()
        dist.recv(x, 0)
    return had_come


@probes.add(["small", "large"], ["compute", "shared", "own"])
def static_send_to_a_late_rank(size, streams):
    """Rank 0 sends, then receives an earlier message. Return whether rank 1 had come by then."""
    count, came = LARGE if size == "large" else 1, probes.folder / f"came-{size}-{streams}"
    waits = size == "large" and streams != "own"
    ring = process_group.new_process_group([0, 1], force_new_group=True)
    ring.instantiate()

    def run(*messages):
        with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
            block, received = paddle.static.default_main_program().global_block(), []
            for kind, length in messages:
                if kind == "send":
                    paddle._C_ops.send_v2(paddle.ones([length]), ring.id, 1 - RANK, True, False)
                else:
                    options = 1 - RANK, ring.id, True, False
                    received.append(paddle._C_ops.recv_v2([length], paddle.float32, *options))
                if streams != "compute":
                    block.ops[-1].set_execution_stream(kind if streams == "own" else "shared")
            paddle.static.Executor(paddle.CPUPlace()).run(fetch_list=received)

    if RANK == 1:
        run(("send", 1))
    dist.barrier()
    if RANK == 0:
        run(("send", count), ("recv", 1))
    had_come = came.exists()
    if not waits:
        dist.barrier()
    if RANK == 1:
        time.sleep(0.2 * waits)
        came.touch()
        run(("recv", count))
    return had_come


@probes.add()
def large_ring():
    """A posted receive lets a large send finish, though nothing has waited for it yet."""
    out = paddle.empty([LARGE])
    task = dist.irecv(out, PREVIOUS)
    dist.send(paddle.full([LARGE], float(RANK)), NEXT)
    task.wait()
    return np.unique(out.numpy()).tolist()


@probes.add()
def groups_with_one_id():
    """Each rank makes only its own group. Return the error of using it."""
    try:
        dist.isend(paddle.ones([1]), RANK ^ 1, dist.new_group([RANK // 2 * 2, RANK // 2 * 2 + 1]))
    except RuntimeError as error:
        return str(error)
    return ""


@probes.add()
def groups_with_the_same_ranks():
    pairs = [[first, first + 1] for first in range(0, SIZE, 2)]
    first, second = ([dist.new_group(pair) for pair in pairs][RANK // 2] for _ in range(2))
    peer, outs = RANK ^ 1, [paddle.empty([1], "float16") for _ in range(2)]
    for value, group in enumerate((first, second)):
        dist.send(tensor([10 * RANK + value], "float16"), peer, group)
    dist.recv(outs[1], peer, second)
    dist.recv(outs[0], peer, first)
    return [float(out) for out in outs]


@probes.add()
def objects():
    gathered = []
    dist.all_gather_object(gathered, "x" * RANK)
    return gathered


@probes.add()
def cpu_time_of_a_wait():
    dist.barrier()
    if RANK == 0:
        time.sleep(0.3)
    start = time.thread_time()
    dist.barrier()
    return time.thread_time() - start


@probes.add(["size", "dtype", "call"])
def disagreeing(about):
    group = dist.new_group(list(range(SIZE)))
    differs = RANK == 0 and about
    x = tensor(np.ones(3 if differs == "size" else 4), HALVES[differs == "dtype"])
    if differs == "call":
        dist.all_gather([], x, group)
    else:
        dist.all_reduce(x, group=group)


@probes.add(HALVES)
def large_all_reduce(half):
    """Too large for one round, and of a size that the ranks do not divide."""
    x = tensor(np.arange(150_001) % 16 + RANK, half)
    dist.all_reduce(x)
    return array(x)


@probes.add()
def receive_of_another_size():
    group = dist.new_group(list(range(SIZE)))
    dist.send(paddle.ones([3]), NEXT, group)
    dist.recv(paddle.ones([4]), PREVIOUS, group)


def own_tcp_addresses(listening):
    addresses = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as own:
                    is_listening = own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    if is_listening == listening and own.family != socket.AF_UNIX:
                        addresses.append(own.getsockname()[0])
    return addresses


@probes.add()
def listening_addresses():
    return own_tcp_addresses(listening=True)


@probes.add()
def tcp_connections():
    dist.barrier()
    return len(own_tcp_addresses(listening=False))


@probes.add()
def threads_that_receive_at_once():
    """Rank 1 sends on the groups in turn, from the last, while rank 0 waits on all of them."""
    groups = [dist.new_group(list(range(SIZE))) for _ in range(3)]
    outs = [[paddle.empty([1], "int32") for _ in range(10)] for _ in groups]

    def receive(group, tensors):
        for out in tensors:
            group.process_group.recv(out, 1, True)

    if RANK == 0:
        with ThreadPoolExecutor(len(groups)) as threads:
            list(threads.map(receive, groups, outs))
    elif RANK == 1:
        time.sleep(0.05)
        for number in range(10):
            for at in reversed(range(len(groups))):
                dist.send(paddle.full([1], 10 * at + number, "int32"), 0, groups[at])
    return [[int(out) for out in tensors] for tensors in outs]


@probes.add()
def descriptors_around_new_groups():
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        dist.barrier(dist.new_group(list(range(SIZE))))
    return before, len(os.listdir("/proc/self/fd"))
