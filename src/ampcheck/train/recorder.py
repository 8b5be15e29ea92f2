"""Copies this rank's part of tensors. It never communicates, so it cannot change the training."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.case import PADDLE_DTYPES
from ampcheck.halves import from_bfloat16_bits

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
    return np.reshape(tensor.process_mesh.process_ids, tensor.process_mesh.shape)


def largest_magnitude(values: Any) -> float:
    """NaN if any value is."""
    if values.dtype == np.uint16:
        values = from_bfloat16_bits(values)
    return float(np.abs(values).max(initial=0))


def placement_name(placement: Any) -> str:
    if placement.is_shard():  # a dim that two axes split has a placement without get_dim
        return f"S{next(dim for dim in itertools.count() if placement.is_shard(dim))}"
    return _REDUCTIONS[placement.reduce_type()] if placement.is_partial() else "R"


@dataclass
class _Segment:
    layout: dict[str, Any]
    steps: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)


class Recorder:
    def __init__(self) -> None:
        self._segments: dict[tuple[str, str], dict[str, _Segment]] = defaultdict(dict)
        self._shortcuts: dict[Any, _Segment] = {}

    def add(self, role: str, name: str, step: int, tensor: Any) -> Any | None:
        """Record this rank's part of a dygraph tensor, and return it."""
        if (local := local_part(tensor)) is None:
            return None
        values = local.numpy()
        placements = tuple(map(placement_name, tensor.placements)) if local is not tensor else ()
        if (key := (role, name, tensor.dtype, placements)) not in self._shortcuts:
            # Asking for the mesh is slow, and a tensor keeps it from step to step.
            mesh = mesh_of(tensor) if placements else np.array(dist.get_rank())
            layout = _layout(dtype_name(tensor), mesh, placements)
            self._shortcuts[key] = self._segment(role, name, layout)
        segment = self._shortcuts[key]
        if segment.steps[-1:] != [step]:
            segment.steps.append(step)
            segment.values.append(values)
        return values

    def add_array(
        self, role: str, name: str, step: int, values: Any, dtype: str, mesh: Any, placements: Any
    ) -> None:
        """Record a local array, with its mesh as an array of ranks and its placements by name."""
        segment = self._segment(role, name, _layout(dtype, np.asarray(mesh), tuple(placements)))
        segment.steps.append(step)
        segment.values.append(values)

    def export(self) -> dict[str, dict[str, list[dict[str, Any]]]]:
        tensors: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(dict)
        for (role, name), segments in self._segments.items():
            tensors[role][name] = [
                {**segment.layout, "steps": segment.steps, "values": np.stack(segment.values)}
                for segment in segments.values()
            ]
        return dict(tensors)

    def _segment(self, role: str, name: str, layout: dict[str, Any]) -> _Segment:
        return self._segments[role, name].setdefault(repr(layout), _Segment(layout))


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
