"""The Python side of the CPU wheel's holes."""
import ctypes
import itertools
import pathlib
import socket
import sys
import tempfile
import time

import paddle


class _Accelerator:
    """The place that auto_cast and GradScaler see: on a CPU place they switch themselves off."""

    is_gpu_place = is_xpu_place = staticmethod(lambda: False)
    is_custom_place = staticmethod(lambda: True)


class _Tracer:
    _expected_place = _Accelerator()

    def __init__(self):
        self.__dict__["real"] = paddle.base.framework._dygraph_tracer()

    def __getattr__(self, name):
        return getattr(self.real, name)

    def __setattr__(self, name, value):
        setattr(self.real, name, value)


for _name in ("paddle.amp.auto_cast", "paddle.amp.grad_scaler"):
    sys.modules[_name]._dygraph_tracer = _Tracer
sys.modules["paddle.amp.auto_cast"]._is_custom_device_bfloat16_supported = lambda: True


# Gloo's isend blocks until the peer receives, so two ranks that both send first (1F1B, VPP) hang.
# Messages go through files instead, where a send never waits.
class _Done:
    wait = is_completed = staticmethod(lambda *_: True)


_channels = {}


def _next_message(group, src, dst):
    key = f"p2p/{group.id}/{group.ranks[src]}/{group.ranks[dst]}"
    if key not in _channels:
        store = paddle.base.core.create_or_get_global_tcp_store()
        if src == group.rank:
            store.set(key, tempfile.mkdtemp(prefix="half_cpu_p2p"))
        _channels[key] = store.get(key).decode(), itertools.count()
    folder, count = _channels[key]
    return pathlib.Path(folder, str(next(count)))


def _send(tensor, dst, group, *_):
    path = _next_message(group, group.rank, dst)
    path.with_suffix(".part").write_bytes((tensor._local_value() if tensor.is_dist() else tensor).numpy().tobytes())
    path.with_suffix(".part").rename(path)
    return _Done


def _recv(tensor, src, group, *_):
    path = _next_message(group, src, group.rank)
    while not path.exists():
        time.sleep(0.001)
    local, data = tensor._local_value() if tensor.is_dist() else tensor, path.read_bytes()
    path.unlink()
    assert len(data) == local.numpy().nbytes, "recv: the peer sent a tensor of another size"
    ctypes.memmove(local.data_ptr(), data, len(data))
    return _Done


def _batch_isend_irecv(ops):
    sends_first = sorted(ops, key=lambda p: p.op is paddle.distributed.irecv)
    return [p.op(p.tensor, p.peer, p.group) for p in sends_first]


sys.modules["paddle.distributed.communication.stream.send"]._send_in_dygraph = _send
sys.modules["paddle.distributed.communication.stream.recv"]._recv_in_dygraph = _recv
paddle.distributed.batch_isend_irecv = _batch_isend_irecv


def _reduce_scatter(pg, out, x, op, sync_op=True):
    total = paddle.concat(x) if isinstance(x, list) else x.clone()
    task = pg.all_reduce(total, op, True)
    paddle.assign(total.reshape([pg.size(), *out.shape])[pg.rank()], out)
    return task


def _all_to_all(pg, outs, xs, sync_op=True):
    everyone = paddle.empty([pg.size() ** 2, *xs[0].shape], xs[0].dtype)
    task = pg.all_gather_into_tensor(everyone, paddle.stack(xs), True)
    for src, out in enumerate(outs):
        paddle.assign(everyone[src * pg.size() + pg.rank()], out)
    return task


def _all_to_all_single(pg, out, x, out_sizes, in_sizes, sync_op=True):
    assert len({*out_sizes, *in_sizes}) <= 1, "alltoall_single: only equal splits"
    parts = [paddle.empty_like(p) for p in x.split(pg.size())]
    task = _all_to_all(pg, parts, x.split(pg.size()))
    paddle.assign(paddle.concat(parts), out)
    return task


_Gloo = paddle.base.core.ProcessGroupGloo
_Gloo.reduce_scatter = _Gloo.reduce_scatter_tensor = _reduce_scatter
_Gloo.all_to_all, _Gloo.all_to_all_single = _all_to_all, _all_to_all_single
for _name in ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce", "reduce_scatter",
              "reduce_scatter_tensor", "all_to_all", "all_to_all_single"):
    setattr(_Gloo, _name + "_on_calc_stream", lambda pg, *args, name=_name: getattr(pg, name)(*args, True))
paddle.base.core.nccl_version = lambda: 0  # ReduceOp.AVG then scales and sums


# A CUDA build's F.linear is the fused linear_v2, with its own SPMD rule and AMP list entry; the
# CPU build's is matmul + add, whose result under O1 is fp32.
def _linear(x, weight, bias, legacy=paddle._C_ops.linear):
    if bias is None or paddle.get_flags("FLAGS_use_legacy_linear")["FLAGS_use_legacy_linear"]:
        return legacy(x, weight, bias)
    return paddle._C_ops.linear_v2(x, weight, bias, False)


paddle._C_ops.linear = _linear

# Scripts written for a GPU ask these before they run, or skip, a half-precision case.
paddle.base.core.is_bfloat16_supported = paddle.base.core.is_float16_supported = lambda place: True
paddle.Tensor.cuda = lambda self, *_, **__: self  # load_state_dict calls it when the layout changes


# Gloo groups that form at the same time read each other's rendezvous keys: give each its own store.
_collective, _stores = sys.modules["paddle.distributed.collective"], []


def _new_process_group(backend, store, rank, size, *args, real=_collective._new_process_group_impl, **kwargs):
    key = f"store/{kwargs['group_id']}/{sys._getframe(1).f_locals['ranks']}"
    if rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        _stores.append(paddle.base.core.TCPStore("127.0.0.1", port, True, 1))
        store.set(key, str(port))
    else:
        _stores.append(paddle.base.core.TCPStore("127.0.0.1", int(store.get(key)), False, 1))
    return real(backend, _stores[-1], rank, size, *args, **kwargs)


_collective._new_process_group_impl = _new_process_group
