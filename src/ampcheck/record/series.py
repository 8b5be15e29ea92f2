"""Joins the ranks' parts of one tensor into the whole tensor, over steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ampcheck.paddle_types import Array, Mesh
from ampcheck.record.halves import widened
from ampcheck.record.layout import Layout
from ampcheck.record.placements import DISJOINT, is_partial, join_parts

Floats = NDArray[np.float64]


@dataclass
class Segment:
    """One rank's part of a tensor, at the steps that share a layout."""

    layout: Layout
    steps: list[int]
    values: Array
    """A row for each step, in the tensor's own dtype."""
    whole_size: int = 0
    """If `values` is a sample, the number of elements in the whole tensor."""
    squares: list[float] = field(default_factory=list)
    """If `values` is a sample, each step's sum of squares over all of this rank's part."""
    terms: int = 0
    """If `values` is a sketch, how many of the tensor's elements each value sums."""


@dataclass
class Series:
    """One whole tensor over steps. Shards are joined, and partial values summed in float64."""

    steps: list[int]
    layouts: list[Layout]
    values: Floats
    magnitudes: Floats
    """The sum of the absolute partial values, to which rounding errors are proportional."""
    disagreements: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)
    """Steps at which replicas differ, or at which only some ranks hold a value, with the ranks."""
    whole_norms: Floats | None = None
    """Present if `values` is a sample. Exact, except that a partial tensor's are estimates."""
    terms: int = 0
    """If `values` is a sketch, how many of the tensor's elements each value sums."""

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.layouts[0].ranks if self.layouts else ()

    @property
    def is_sample(self) -> bool:
        return self.whole_norms is not None

    def norms(self) -> Floats:
        """Return the norm of the whole tensor at each step."""
        return norms(self.values) if self.whole_norms is None else self.whole_norms

    def values_at(self, steps: Sequence[int]) -> Floats:
        """Return the values at these steps. They are read-only, as they may not be a copy."""
        rows = [self.steps.index(step) for step in steps]
        is_run = rows and rows == list(range(rows[0], rows[-1] + 1))
        values = self.values[rows[0] : rows[-1] + 1] if is_run else self.values[rows]
        values.flags.writeable = False
        return values

    def at(self, steps: Sequence[int]) -> "Series":
        rows = [self.steps.index(step) for step in steps]
        layouts = [self.layouts[row] for row in rows]
        whole = None if self.whole_norms is None else self.whole_norms[rows]
        values, magnitudes = self.values[rows], self.magnitudes[rows]
        return Series(list(steps), layouts, values, magnitudes, [], whole, self.terms)


def join(segments: Sequence[tuple[int, Segment]]) -> Series:
    """Join one tensor's segments, each given with its rank."""
    held: dict[Layout, dict[int, list[Segment]]] = defaultdict(lambda: defaultdict(list))
    for rank, segment in segments:
        held[segment.layout][rank].append(segment)
    parts = [_join_ranks(layout, by_rank) for layout, by_rank in held.items()]
    return parts[0] if len(parts) == 1 else concatenate(parts)


def concatenate(parts: Sequence[Series]) -> Series:
    """Combine series that hold different steps of the same tensor."""
    filled = [part for part in parts if part.steps] or parts[:1]
    steps = [step for part in filled for step in part.steps]
    joined = Series(
        steps,
        [layout for part in filled for layout in part.layouts],
        np.concatenate([part.values for part in filled]),
        np.concatenate([part.magnitudes for part in filled]),
        [],
        np.concatenate([part.norms() for part in filled]) if filled[0].is_sample else None,
        filled[0].terms,
    ).at(sorted(set(steps)))
    joined.disagreements = sorted(found for part in parts for found in part.disagreements)
    return joined


def differing_rows(left: Floats, right: Floats) -> list[int]:
    """Return the rows that are not equal. NaN counts as equal to NaN."""
    if left.shape != right.shape:
        return list(range(len(left)))
    differs = left != right
    if not differs.any():
        return []
    differs &= ~(np.isnan(left) & np.isnan(right))
    return [int(row) for row in np.flatnonzero(differs.reshape(len(left), -1).any(axis=1))]


def norms(values: Floats) -> Floats:
    """Return the norm of each step's tensor."""
    rows = values.reshape(len(values), int(np.prod(values.shape[1:])))
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))


def _add_empty_parts(layout: Layout, by_rank: dict[int, list[Segment]]) -> None:
    """Give zeros to the ranks that own none of a sharded tensor, and so recorded nothing."""
    mesh = np.moveaxis(layout.mesh, layout.placements.index(DISJOINT), -1)
    for group in mesh.reshape(-1, mesh.shape[-1]).tolist():
        held = next(filter(None, (by_rank[rank] for rank in group)), [])
        for rank in group:
            by_rank[rank] = by_rank[rank] or [
                replace(part, values=np.zeros_like(part.values), squares=[0.0] * len(part.squares))
                for part in held
            ]


def _join_ranks(layout: Layout, by_rank: dict[int, list[Segment]]) -> Series:
    """Join the steps that every rank recorded. Any other step counts as a disagreement."""
    if DISJOINT in layout.placements:
        _add_empty_parts(layout, by_rank)
    own_steps = {
        rank: [step for segment in by_rank[rank] for step in segment.steps] for rank in layout.ranks
    }
    recorded = [set(steps) for steps in own_steps.values()]
    steps = sorted(set.intersection(*recorded))
    disagreements = [(s, layout.ranks) for s in sorted(set.union(*recorded).difference(steps))]
    if not steps:
        return Series([], [], np.zeros(0), np.zeros(0), disagreements)
    first = by_rank[layout.ranks[0]][0]

    def shared_rows(rank: int, arrays: Sequence[ArrayLike]) -> Floats:
        stored = np.concatenate([widened(np.asarray(array)) for array in arrays])
        if own_steps[rank] != steps:
            stored = stored[[own_steps[rank].index(step) for step in steps]]
        return np.asarray(stored, np.float64)

    def join_axes(mesh: NDArray[Mesh], words: tuple[str, ...]) -> tuple[Floats, Floats, ArrayLike]:
        """Return the values, their magnitudes, and for a sample the whole sums of squares."""
        if not words:
            segments = by_rank[rank := int(mesh)]
            own = shared_rows(rank, [segment.values for segment in segments])
            sums = [segment.squares for segment in segments]
            return own, np.abs(own), shared_rows(rank, sums) if first.whole_size else 0.0
        word, parts = words[0], [join_axes(submesh, words[1:]) for submesh in mesh]
        values, magnitudes, squares = zip(*parts, strict=True)
        if word == "R":
            for submesh, other in zip(mesh[1:], values[1:], strict=True):
                for row in differing_rows(values[0], other):
                    pair = tuple(int(rank) for rank in (*np.ravel(mesh[0]), *np.ravel(submesh)))
                    disagreements.append((steps[row], pair))
            return parts[0]
        total = np.nan if is_partial(word) and word != DISJOINT else sum(squares)
        return join_parts(values, word, 1), join_parts(magnitudes, word, 1), total

    with np.errstate(invalid="ignore"):
        values, magnitudes, squares = join_axes(layout.mesh, layout.placements)
    series = Series(steps, [layout] * len(steps), values, magnitudes, sorted(disagreements))
    series.terms = first.terms
    if first.whole_size:
        estimates = norms(values) * np.sqrt(first.whole_size / values[0].size)
        series.whole_norms = np.where(np.isnan(squares), estimates, np.sqrt(squares))
    return series
