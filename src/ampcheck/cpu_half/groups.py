"""Gives Gloo's process groups the collectives that NCCL's have."""

import ctypes
import importlib
import sys
from collections.abc import Callable, Sequence

import paddle
from paddle.base import core
from paddle.distributed.fleet.utils import tensor_fusion_helper

from ampcheck.cpu_half import native
from ampcheck.paddle_types import Group, PaddleObject, Tensor

_NCCL_VERSION = 22105  # Paddle asks before it uses ReduceOp.AVG
_ON_CALC_STREAM = (
    *("all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "all_to_all_single"),
    *("all_to_all_tensor", "broadcast", "recv", "reduce", "reduce_scatter"),
    *("reduce_scatter_tensor", "scatter", "scatter_tensor", "send"),
)

_ids: dict[Group, int] = {}  # by process group


class FinishedTask:
    """The task of a call that has finished."""

    def wait(self, timeout: Tensor = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return self.wait()

    def synchronize(self) -> None:
        self.wait()


def install() -> None:
    _pass_members_to_library()
    gloo = core.ProcessGroupGloo
    native.replace(gloo, "reduce_scatter", _reduce_scatter)
    native.replace(gloo, "reduce_scatter_tensor", _reduce_scatter)
    native.replace(gloo, "all_to_all", _all_to_all)
    native.replace(gloo, "all_to_all_tensor", _all_to_all)
    native.replace(gloo, "all_to_all_single", _all_to_all_single)
    for name in _ON_CALC_STREAM:
        setattr(gloo, f"{name}_on_calc_stream", _synchronous(name))
    gloo.eager_connect_ring_exchange = lambda group, *_: None  # the ranks are connected already
    core.nccl_version = lambda: _NCCL_VERSION
    # Tensor fusion aligns its buffers for the device, and then empties the GPU's cache.
    tensor_fusion_helper.__current_device_type__ = "gpu"
    paddle.device.cuda.empty_cache = lambda: None
    # load_state_dict moves what it sends and receives to the GPU.
    for move in ("cuda", "pin_memory"):
        native.replace(paddle.Tensor, move, lambda self, *_, **__: self)


def _pass_members_to_library() -> None:
    """Tell the library each new group's ranks, as Paddle passes only the group's size to C++.

    All groups share one set of sockets, so each must know its members' global ranks.
    """

    def new_process_group(
        backend: str, store: PaddleObject, rank: int, size: int, *more: object, **named: int
    ) -> Group:
        members = list(sys._getframe(1).f_locals.get("ranks", range(size)))
        native.library().cpu_half_name_members((ctypes.c_int * size)(*members), size)
        group = original(
            "gloo" if backend == "nccl" else backend, store, rank, size, *more, **named
        )
        _ids[group] = named.get("group_id", 0)
        return group

    for caller in ("parallel", "collective"):
        module = importlib.import_module(f"paddle.distributed.{caller}")
        original = native.replace(module, "_new_process_group_impl", new_process_group)


def _synchronous(name: str) -> Callable[..., PaddleObject]:
    return lambda group, *arguments: getattr(group, name)(*arguments, True)


class _Memory(ctypes.Structure):
    _fields_ = (("dtype", ctypes.c_char_p), ("data", ctypes.c_void_p), ("count", ctypes.c_int64))


def _parts(tensors: Tensor, count: int, rows: Sequence[int] = ()) -> ctypes.Array[_Memory]:
    """Describe the memory of `count` tensors, or of one tensor split by `rows` (else evenly)."""
    if not isinstance(tensors, paddle.Tensor):
        parts = [_parts(tensor, 1)[0] for tensor in tensors]
    elif not tensors.is_contiguous():
        raise ValueError("a collective needs contiguous tensors")
    else:
        whole = tensors._local_value() if tensors.is_dist() else tensors
        size, height = int(whole.size), whole.shape[0] if rows else count
        rows = rows or [1] * count
        if sum(rows) != height or (size and size % height):
            raise ValueError(f"cannot split a tensor of shape {whole.shape} into {count} parts")
        dtype = str(whole.dtype).removeprefix("paddle.").encode()
        address, parts = whole.data_ptr() if size else 0, []
        for part_rows in rows:
            parts.append(_Memory(dtype, address, size and size // height * part_rows))
            address += parts[-1].count * whole.element_size()
    if len(parts) != count:
        raise ValueError(f"a group of {count} ranks needs {count} parts, not {len(parts)}")
    return (_Memory * count)(*parts)


def _finish(problem: bytes | None) -> FinishedTask:
    if problem:
        raise RuntimeError(problem.decode(errors="replace"))
    return FinishedTask()


def call_with_peer(function: str, group: Group, peer: int) -> None:
    _finish(getattr(native.library(), f"cpu_half_{function}")(_ids[group], peer))


def _reduce_scatter(
    group: Group, out: Tensor, x: Tensor, op: PaddleObject, sync_op: bool = True
) -> FinishedTask:
    parts, result = _parts(x, group.size()), _parts(out, 1)
    return _finish(native.library().cpu_half_reduce_scatter(_ids[group], parts, result, int(op)))


def _all_to_all(group: Group, out: Tensor, x: Tensor, sync_op: bool = True) -> FinishedTask:
    return _all_to_all_single(group, out, x, (), ())


def _all_to_all_single(
    group: Group,
    out: Tensor,
    x: Tensor,
    out_rows: Sequence[int],
    rows: Sequence[int],
    sync_op: bool = True,
) -> FinishedTask:
    parts, outs = _parts(x, group.size(), rows), _parts(out, group.size(), out_rows)
    return _finish(native.library().cpu_half_all_to_all(_ids[group], parts, outs))
