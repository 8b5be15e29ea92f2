"""Copies this rank's part of tensors. It never communicates, so it cannot change the training."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.cases.case import PADDLE_DTYPES
from ampcheck.record.halves import from_bfloat16_bits
from ampcheck.record.trace import RankTrace

_LARGEST_FP16 = 65504
_DTYPE_NAMES = {getattr(paddle, long): short for short, long in PADDLE_DTYPES.items()}
_REDUCTIONS = {
    dist.ReduceType.kRedSum: "sum",
    dist.ReduceType.kRedAvg: "avg",
    dist.ReduceType.kRedMax: "max",
}


def dtype_name(tensor: Any) -> str:
    return _DTYPE_NAMES.get(tensor.dtype) or str(tensor.dtype)


def is_float(tensor: Any) -> bool:
    return isinstance(tensor, paddle.Tensor) and tensor.dtype in _DTYPE_NAMES


def local_part(tensor: Any) -> Any | None:
    """The dense tensor that this rank holds, if any."""
    if tensor is None or not tensor._is_initialized():
        return None
    return tensor._local_value() if tensor.is_dist() else tensor


def mesh_of(tensor: Any) -> Any:
    """The ranks of a distributed tensor's mesh, as an array."""
    mesh = tensor.process_mesh
    return np.array(mesh.process_ids).reshape(mesh.shape)


def largest_magnitude(values: Any) -> float:
    """NaN if any value is."""
    if values.dtype == np.uint16:
        values = from_bfloat16_bits(values)
    return float(np.abs(values).max(initial=0))


def note_overflow(seen: RankTrace, step: int, gradients: Sequence[Any], ranks: int) -> None:
    """From this rank's parts of a step's gradients, as arrays."""
    peaks = {}
    for dtype in {values.dtype for values in gradients}:
        joined = np.concatenate([one for one in gradients if one.dtype == dtype], axis=None)
        peaks[dtype.type] = largest_magnitude(joined)
    seen.overflowed.append(not all(map(math.isfinite, peaks.values())))
    if peaks.get(np.float16, 0) * ranks > _LARGEST_FP16:
        seen.near_overflow.append(step)


def placement_name(placement: Any) -> str:
    if placement.is_shard():  # a dim that two axes split has a placement without get_dim
        return f"S{next(dim for dim in itertools.count() if placement.is_shard(dim))}"
    return _REDUCTIONS[placement.reduce_type()] if placement.is_partial() else "R"


@dataclass
class _Segment:
    layout: dict[str, Any]
    dtype: Any
    shape: tuple[int, ...]
    steps: list[int] = field(default_factory=list)
    content: bytearray = field(default_factory=bytearray)
    """Copied, since Paddle gives each tensor that is kept a page of memory to itself."""

    def append(self, step: int, values: Any) -> None:
        if values.shape != self.shape:
            raise ValueError(f"a tensor of shape {self.shape} has become one of {values.shape}")
        self.steps.append(step)
        self.content += values.tobytes()

    def export(self) -> dict[str, Any]:
        values = np.frombuffer(bytes(self.content), self.dtype)
        rows = values.reshape(len(self.steps), *self.shape)
        return {**self.layout, "steps": self.steps, "values": rows}


class Recorder:
    def __init__(self) -> None:
        self._segments: dict[tuple[str, str], dict[str, _Segment]] = defaultdict(dict)
        self._shortcuts: dict[Any, _Segment] = {}

    def add(self, role: str, name: str, step: int, tensor: Any, owner: Any = None) -> Any | None:
        """Record this rank's part of a dygraph tensor, and return it.

        `owner` is the parameter whose state or gradient it is.
        """
        if (local := local_part(tensor)) is None:
            return None
        values = local.numpy()
        if owner is not None and not owner.ndim:  # clipping gives its gradient the shape [1]
            values = values.reshape(())
        # Asking for the layout is slow, and a tensor keeps its mesh from step to step.
        key = role, name, values.dtype, "" if local is tensor else repr(tensor.placements)
        if (segment := self._shortcuts.get(key)) is None:
            layout = _layout(dtype_name(tensor), *_where(tensor, owner))
            segment = self._shortcuts[key] = self._segment(role, name, layout, values)
        if segment.steps[-1:] != [step]:
            segment.append(step, values)
        return values

    def add_array(
        self, role: str, name: str, step: int, values: Any, dtype: str, mesh: Any, placements: Any
    ) -> None:
        """Record a local array, with its mesh as an array of ranks and its placements by name."""
        layout = _layout(dtype, np.asarray(mesh), tuple(placements))
        self._segment(role, name, layout, values).append(step, values)

    def export(self) -> dict[str, dict[str, list[dict[str, Any]]]]:
        tensors: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(dict)
        for (role, name), segments in self._segments.items():
            tensors[role][name] = [segment.export() for segment in segments.values()]
        return dict(tensors)

    def _segment(self, role: str, name: str, layout: dict[str, Any], like: Any) -> _Segment:
        empty = _Segment(layout, like.dtype, like.shape)
        return self._segments[role, name].setdefault(repr(layout), empty)


def _where(tensor: Any, owner: Any) -> tuple[Any, tuple[str, ...]]:
    if tensor.is_dist():
        return mesh_of(tensor), tuple(map(placement_name, tensor.placements))
    # Paddle places no state for a single row, and replicates a dense tensor at its first use.
    if owner is not None and owner.is_dist() and owner.shape[:1] == [1]:
        return mesh_of(owner), ("R",) * len(owner.placements)
    return np.array(dist.get_rank()), ()


def _layout(dtype: str, mesh: Any, placements: tuple[str, ...]) -> dict[str, Any]:
    """The layout on two axes, data-parallel then tensor-parallel, whatever the mesh has."""
    names = list(placements[: mesh.ndim])
    while mesh.ndim > 2 and 1 in mesh.shape:
        axis = mesh.shape.index(1)
        mesh = mesh.squeeze(axis)
        del names[axis]
    if mesh.ndim > 2:  # the global mesh, whose pipeline axis can only replicate
        stage = int(np.argwhere(mesh == dist.get_rank())[0][0])
        mesh, names = mesh[stage], names[1:]
    mesh = mesh.reshape([*mesh.shape, 1, 1][:2])
    names = [
        name if size > 1 else "R"
        for name, size in zip([*names, "R", "R"], mesh.shape, strict=False)
    ]
    return {"dtype": dtype, "mesh": mesh.tolist(), "placements": names}
