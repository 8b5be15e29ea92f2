"""isend and irecv that return at once, as NCCL's do.

The library's send never waits. Its receive does, so an irecv is only queued, and runs
when something waits for it, for its batch, or for a later receive from the same peer.

NCCL finishes a send only once its buffer holds the rest of the data. So waiting for a large send
waits for a receipt, which the peer sends when it starts its receive.
"""

import importlib
from collections import defaultdict, deque

from paddle.base import core

from ampcheck.cpu_half import native
from ampcheck.cpu_half.groups import FinishedTask, call_with_peer
from ampcheck.paddle_types import Group, Tensor

_LARGE_BYTES = 4 << 20  # the default of NCCL_BUFFSIZE

_native_send, _native_receive = core.ProcessGroupGloo.send, core.ProcessGroupGloo.recv
_pending_receives: dict[tuple[Group, int], deque["_Task"]] = defaultdict(deque)  # by group and peer
_pending_sends: dict[tuple[Group, int], deque["_Task"]] = defaultdict(deque)  # the large ones
_open_batches: dict[Group, list["_Task"]] = {}  # by group, the blocking calls that are yet to wait


class _Task(FinishedTask):
    def __init__(self, group: Group, peer: int, into: Tensor = None) -> None:
        self._group, self._peer, self._into = group, peer, into
        self.batch: list[_Task] = []
        self._queue = _pending_receives[group, peer]
        if into is not None:
            self._queue.append(self)

    def wait(self, timeout: object = None) -> bool:
        for task in (*self.batch, self):
            while task._into is not None:
                task._queue.popleft()._receive()
        for task in (*self.batch, self):
            sends = _pending_sends[task._group, task._peer]
            while task in sends:
                sends.popleft()
                call_with_peer("await_receipt", task._group, task._peer)
        self.batch = []
        return True

    def _receive(self) -> None:
        into, self._into = self._into, None
        _native_receive(self._group, into, self._peer, True)


def install() -> None:
    gloo = core.ProcessGroupGloo
    native.replace(gloo, "send", _send)
    native.replace(gloo, "recv", _receive)
    # Each tensor-parallel rank of a stage sends only a part of a tensor to the next stage.
    partial = {"send": _send_part, "recv": _receive_part, "all_gather": _join_parts}
    for name, call in partial.items():
        native.replace(gloo, f"{name}_partial", call)
        native.replace(gloo, f"{name}_partial_on_calc_stream", call)
    native.replace(gloo, "_start_coalescing", _start_batch)
    native.replace(gloo, "_end_coalescing", _end_batch)
    # These implement paddle.distributed.wait, whose kernels a CPU build lacks.
    groups = importlib.import_module("paddle.distributed.communication.group")
    native.replace(groups, "_sync_calc_stream", lambda tensor: None)
    native.replace(groups, "_sync_comm_stream", lambda tensor, ring_id=0: finish_receives())


def finish_receives() -> None:
    for queue in _pending_receives.values():
        if queue:
            queue[-1].wait()


def _send(group: Group, tensor: Tensor, dst: int, sync_op: bool = True) -> _Task:
    _native_send(group, _local(tensor), dst, True)
    task = _Task(group, dst)
    if _is_large(tensor):
        _pending_sends[group, dst].append(task)
        if sync_op:
            _block(group, task)
    return task


def _receive(group: Group, tensor: Tensor, src: int, sync_op: bool = True) -> _Task:
    task = _Task(group, src, _local(tensor))
    if _is_large(tensor):
        call_with_peer("send_receipt", group, src)
    if sync_op:
        _block(group, task)
    return task


def _send_part(
    group: Group, tensor: Tensor, dst: int, parts: int, index: int, sync_op: bool = True
) -> _Task:
    return _send(group, _part(tensor, parts, index), dst, sync_op)


def _receive_part(
    group: Group, tensor: Tensor, src: int, parts: int, index: int, sync_op: bool = True
) -> _Task:
    return _receive(group, _part(tensor, parts, index), src, sync_op)


def _join_parts(group: Group, out: Tensor, tensor: Tensor, parts: int, index: int) -> FinishedTask:
    own = _part(tensor, parts, index)._copy_to(tensor.place, True)
    group.all_gather_into_tensor(_part(out, 1, 0), own, True)
    return FinishedTask()


def _part(tensor: Tensor, parts: int, index: int) -> Tensor:
    """Return one of equal, flat parts of the tensor. It shares the tensor's memory."""
    if not tensor.is_contiguous():
        raise ValueError("a collective needs contiguous tensors")
    flat, size = tensor._slice(0, tensor.shape[0]), int(tensor.size)
    flat.get_tensor()._set_dims([size])
    return flat._slice(size // parts * index, size // parts * (index + 1))


def _block(group: Group, task: _Task) -> None:
    """NCCL starts a batch's calls together, so one that blocks waits only at the batch's end."""
    if group in _open_batches:
        _open_batches[group].append(task)
    else:
        task.wait()


def _start_batch(group: Group) -> None:
    _open_batches[group] = []


def _end_batch(group: Group, tasks: list[_Task] | None = None) -> None:
    """Make waiting for any task wait for its whole batch, as the pipeline schedules expect."""
    for task in tasks or ():
        task.batch = [other for other in tasks or () if other is not task]
    for task in _open_batches.pop(group, ()):
        task.wait()


def _is_large(tensor: Tensor) -> bool:
    return bool(_local(tensor).size * tensor.element_size() >= _LARGE_BYTES)


def _local(tensor: Tensor) -> Tensor:
    return tensor._local_value() if tensor.is_dist() else tensor
