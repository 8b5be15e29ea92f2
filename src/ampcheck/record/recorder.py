"""Copies this rank's part of tensors. Recording does not change the training."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.cases.axes import PADDLE_DTYPES
from ampcheck.paddle_internals.tensors import gradient_of, local_part, values_of
from ampcheck.paddle_types import Array, Tensor
from ampcheck.record.halves import LARGEST_FP16, widened
from ampcheck.record.layout import Layout
from ampcheck.record.placements import placement_words
from ampcheck.record.sampling import sample, sketch, sketch_role, sum_of_squares
from ampcheck.record.series import Segment
from ampcheck.record.trace import RankTrace, Tensors

DTYPE_NAMES = {long: short for short, long in PADDLE_DTYPES.items()}
_NAMES_BY_DTYPE = {getattr(paddle, long): short for long, short in DTYPE_NAMES.items()}


def dtype_name(tensor: Tensor) -> str:
    return _NAMES_BY_DTYPE.get(tensor.dtype) or str(tensor.dtype)


def is_float(tensor: object) -> bool:
    return isinstance(tensor, paddle.Tensor) and tensor.dtype in _NAMES_BY_DTYPE


def _mesh_ranks(tensor: Tensor) -> Array:
    """Return the ranks of a distributed tensor's mesh, as an array."""
    mesh = tensor.process_mesh
    return np.array(mesh.process_ids).reshape(mesh.shape)


def layout_of(tensor: Tensor, owner: Tensor = None, data_parallel: int = 1) -> Layout:
    """Return the tensor's layout. `owner` is the parameter whose state or gradient it is.

    A dense tensor belongs to this rank alone, unless `data_parallel` ranks each hold a copy.
    """
    dtype = dtype_name(tensor)
    if tensor.is_dist():
        placements = placement_words(tensor)
        return Layout.of(dtype, _mesh_ranks(tensor), tensor.process_mesh.dim_names, placements)
    # Paddle places no state for a single row, and replicates a dense tensor at its first use.
    if owner is not None and owner.is_dist() and (owner.shape[:1] == [1] or data_parallel > 1):
        return Layout.of(dtype, _mesh_ranks(owner), owner.process_mesh.dim_names, ())
    if data_parallel > 1:
        return Layout.of(dtype, range(data_parallel), ["dp"], ())
    return Layout(dtype, (dist.get_rank(),))


def _empty_shard(tensor: Tensor) -> Tensor | None:
    """Return this rank's shard if it has no elements. Paddle calls that not initialized."""
    if tensor is None or not tensor.is_dist():
        return None
    if (rank := dist.get_rank()) not in tensor.process_mesh.process_ids:
        return None
    shape = [len(extent) for extent in layout_of(tensor).region(tensor.shape, rank)]
    return paddle.empty(shape, tensor.dtype) if 0 in shape and 0 not in tensor.shape else None


def with_partials_summed(tensor: Tensor) -> Tensor:
    """Reduce a partial tensor into a copy, which communicates. Return any other as it is."""
    if not tensor.is_dist() or not any(kind.is_partial() for kind in tensor.placements):
        return tensor
    whole = [dist.Replicate() if kind.is_partial() else kind for kind in tensor.placements]
    with paddle.no_grad():
        return dist.reshard(tensor.detach(), tensor.process_mesh, whole)


def note_overflow(seen: RankTrace, step: int, gradients: Iterable[Array], ranks: int) -> None:
    """Record whether this rank's parts of a step's gradients overflowed, or nearly did."""
    overflowed = is_near = False
    for values in gradients:
        wide = widened(values)
        peak = float(max(wide.max(initial=0), -wide.min(initial=0)))
        overflowed |= not math.isfinite(peak)
        is_near |= values.dtype == np.float16 and peak * ranks > LARGEST_FP16
    seen.overflowed.append(overflowed)
    if is_near:
        seen.near_overflow.append(step)


def whole_norm(tensor: Tensor) -> float:
    """Return a distributed tensor's norm. The ranks communicate."""
    replicated = [dist.Replicate()] * len(tensor.placements)
    with paddle.no_grad():
        whole: Tensor = local_part(dist.reshard(tensor.detach(), tensor.process_mesh, replicated))
    return math.sqrt(sum_of_squares(widened(values_of(whole))))


@dataclass
class _SegmentBuilder:
    """Collects the steps of one `Segment`."""

    layout: Layout
    steps: list[int] = field(default_factory=list)
    content: bytearray = field(default_factory=bytearray)
    """The values are copied here, because each Paddle tensor that is kept holds a whole page."""
    dtype_and_shape: tuple[np.dtype[np.generic], tuple[int, ...]] | None = None
    whole_size: int = 0
    squares: list[float] = field(default_factory=list)
    terms: int = 0

    def append(self, step: int, values: Array) -> None:
        self.dtype_and_shape = self.dtype_and_shape or (values.dtype, values.shape)
        if values.shape != (shape := self.dtype_and_shape[1]):
            raise ValueError(f"a tensor of shape {shape} has become one of {values.shape}")
        self.steps.append(step)
        self.content += values.tobytes()

    def export(self) -> Segment:
        assert self.dtype_and_shape
        dtype, shape = self.dtype_and_shape
        values = np.frombuffer(bytes(self.content), dtype).reshape(len(self.steps), *shape)
        return Segment(self.layout, self.steps, values, self.whole_size, self.squares, self.terms)


class Recorder:
    def __init__(self, sample_above: int | None = None, data_parallel: int = 1) -> None:
        """A tensor with more than `sample_above` elements is kept as a sample and a sketch."""
        self.sample_above, self.data_parallel = sample_above, data_parallel
        self._segments: dict[tuple[str, str], dict[Layout, _SegmentBuilder]] = defaultdict(dict)
        self._segment_cache: dict[object, _SegmentBuilder] = {}

    def add(
        self, role: str, name: str, step: int, tensor: Tensor, owner: Tensor = None
    ) -> Array | None:
        """Record this rank's part of a dygraph tensor, and return all of that part.

        `owner` is the parameter whose state or gradient it is.
        """
        if (local := local_part(tensor)) is None and (local := _empty_shard(tensor)) is None:
            return None
        values = values_of(local)
        if owner is not None and not owner.ndim:  # clipping gives its gradient the shape [1]
            values = values.reshape(())
        # Reading the layout is slow, and a tensor keeps its mesh from step to step.
        key = role, name, values.dtype, "" if local is tensor else repr(tensor.placements)
        if (segment := self._segment_cache.get(key)) is None:
            layout = layout_of(tensor, owner, self.data_parallel)
            segment = self._segment_cache[key] = self._segment(role, name, layout)
        self._append(role, name, step, segment, values, tensor.shape)
        return values

    def samples(self, tensor: Tensor) -> bool:
        """Return whether the tensor is too large to be kept whole."""
        return self._is_large(tensor.shape)

    def partial_norm(self, name: str, parameter: Tensor) -> float | None:
        """Return the gradient's norm if a sample of partial sums cannot give it. Communicates."""
        gradient: Tensor = gradient_of(parameter)
        if not self.samples(parameter) or local_part(gradient) is None or not gradient.is_dist():
            return None
        is_partial = any(axis.is_partial() for axis in gradient.placements)
        return whole_norm(gradient) if is_partial else None

    def add_array(
        self,
        role: str,
        name: str,
        step: int,
        values: Array,
        layout: Layout,
        shape: Sequence[int] = (),
    ) -> None:
        """Only an array that is given its whole tensor's `shape` is sampled."""
        self._append(role, name, step, self._segment(role, name, layout), values, list(shape))

    def export(self) -> Tensors:
        tensors: Tensors = defaultdict(dict)
        for (role, name), segments in self._segments.items():
            tensors[role][name] = [segment.export() for segment in segments.values()]
        return dict(tensors)

    def _segment(self, role: str, name: str, layout: Layout) -> _SegmentBuilder:
        return self._segments[role, name].setdefault(layout, _SegmentBuilder(layout))

    def _is_large(self, shape: list[int]) -> bool:
        return self.sample_above is not None and math.prod(shape) > self.sample_above

    def _append(
        self,
        role: str,
        name: str,
        step: int,
        segment: _SegmentBuilder,
        values: Array,
        shape: list[int],
    ) -> None:
        if segment.steps[-1:] == [step]:
            return
        if not self._is_large(shape):
            segment.append(step, values)
            return
        wide, layout = widened(values), segment.layout
        segment.whole_size = math.prod(shape)
        segment.squares.append(sum_of_squares(wide))
        region = layout.region(shape, dist.get_rank())
        segment.append(step, sample(values, shape, region, self.sample_above or 0))
        # Tensors other than gradients need a sketch only to compare their replicas.
        if role.startswith(("raw", "gradient", "micro")) or "R" in layout.placements:
            sketches = self._segment(sketch_role(role), name, layout.with_shards_summed())
            sums, sketches.terms = sketch(wide, shape, region)
            sketches.append(step, sums)
