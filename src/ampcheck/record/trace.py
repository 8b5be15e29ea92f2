"""What a run did, as plain arrays: the ranks' records, joined into whole tensors.

A rank's record is a dict with the fields of RankTrace and Setup, and "tensors": for each role and
name, a list of segments. A segment holds that rank's values at the steps that share a layout.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ampcheck.record.halves import from_bfloat16_bits

Floats = NDArray[np.float64]

STATE_ROLES = ("weight", "master", "moment1", "moment2")
"""At step s these hold the state before step s. The other roles hold what step s computed:

raw: the gradient after the backward pass, still scaled and perhaps not yet reduced
micro0, micro1, ...: what each micro-batch added to it
gradient: the gradient as the optimizer receives it
drawn: the weights that lazy initialisation drew
output, output_grad: each layer's, at the watched step, with micro-batches in place of steps
"""


@dataclass(frozen=True)
class Layout:
    dtype: str
    mesh: tuple[tuple[int, ...], ...]
    """Ranks, by data-parallel and then tensor-parallel position."""
    placements: tuple[str, ...]
    """For each axis of the mesh: "R", "S0", "S1", ..., or "sum", "avg" or "max" for a partial."""

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(rank for row in self.mesh for rank in row)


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

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.layouts[0].ranks if self.layouts else ()

    def at(self, steps: Sequence[int]) -> "Series":
        rows = [self.steps.index(step) for step in steps]
        layouts = [self.layouts[row] for row in rows]
        return Series(list(steps), layouts, self.values[rows], self.magnitudes[rows])


@dataclass
class ParameterSpec:
    """What the run asked for one parameter, worked out without asking Paddle."""

    ranks: list[int]
    tp_dim: int | None
    keeps_fp32: bool
    """Even at O2."""
    weight_decay: float
    lr_factor: float
    trainable: bool = True


@dataclass
class Setup:
    parameters: dict[str, ParameterSpec]
    learning_rate: float
    clip_norm: float | None = None
    unmatched_patterns: list[str] = field(default_factory=list)
    first_step: int = 0


@dataclass
class RankTrace:
    """What one rank saw for itself. The first four lists have an entry for each step."""

    losses: list[float | None] = field(default_factory=list)
    """None on a rank that does not hold the loss."""
    scales: list[float] = field(default_factory=list)
    """The scale that the step used: 1 without a working scaler."""
    overflowed: list[bool] = field(default_factory=list)
    """Whether a gradient on this rank was not finite after the backward pass."""
    stepped: list[bool] = field(default_factory=list)
    near_overflow: list[int] = field(default_factory=list)
    """Steps at which an fp16 gradient was finite, but so large that a sum over ranks may not be."""
    validation_loss: float | None = None
    uncleared: list[tuple[int, str]] = field(default_factory=list)
    """Steps and parameters whose gradient outlived clear_grad."""
    computed: list[tuple[int, str, str, str]] = field(default_factory=list)
    """The step, kind ("matmul", "softmax" or "activation"), name and dtype of real layers."""
    probes: dict[str, Any] = field(default_factory=dict)
    """Observations beside the training itself, each for the check of that name."""


@dataclass
class Trace:
    setup: Setup
    ranks: list[RankTrace]
    tensors: dict[str, dict[str, Series]]

    @classmethod
    def from_records(cls, records: Sequence[dict[str, Any]]) -> "Trace":
        pieces: dict[str, Any] = defaultdict(lambda: defaultdict(list))
        for rank, record in enumerate(records):
            for role, by_name in record["tensors"].items():
                for name, segments in by_name.items():
                    pieces[role][name] += [(rank, segment) for segment in segments]
        # Under a pipeline schedule a rank may know only its own stage's parameters.
        parameters = {
            name: ParameterSpec(**spec)
            for record in records
            for name, spec in record["setup"]["parameters"].items()
        }
        return cls(
            Setup(**{**records[0]["setup"], "parameters": parameters}),
            [RankTrace(**record["rank"]) for record in records],
            {
                role: {name: _join(segments) for name, segments in by_name.items()}
                for role, by_name in pieces.items()
            },
        )

    def role(self, role: str) -> dict[str, Series]:
        return self.tensors.get(role, {})

    @property
    def steps(self) -> range:
        return range(self.setup.first_step, self.setup.first_step + len(self.ranks[0].stepped))

    @property
    def losses(self) -> list[float]:
        by_step = zip(*(rank.losses for rank in self.ranks), strict=True)
        return [next((x for x in step[::-1] if x is not None), float("nan")) for step in by_step]

    @property
    def validation_loss(self) -> float | None:
        held = [rank.validation_loss for rank in self.ranks if rank.validation_loss is not None]
        return held[-1] if held else None

    @property
    def overflow_steps(self) -> list[int]:
        by_step = zip(*(rank.overflowed for rank in self.ranks), strict=True)
        return [step for step, flags in zip(self.steps, by_step, strict=True) if any(flags)]


def _join(segments: list[tuple[int, dict[str, Any]]]) -> Series:
    held: dict[Layout, dict[int, tuple[list[int], Any]]] = defaultdict(dict)
    for rank, segment in segments:
        mesh = tuple(tuple(row) for row in segment["mesh"])
        layout = Layout(segment["dtype"], mesh, tuple(segment["placements"]))
        held[layout][rank] = segment["steps"], segment["values"]
    parts = [_join_ranks(layout, by_rank) for layout, by_rank in held.items()]
    return parts[0] if len(parts) == 1 else concatenate(parts)


def concatenate(parts: Sequence[Series]) -> Series:
    """One series from several that hold different steps of the same tensor."""
    disagreements = sorted(found for part in parts for found in part.disagreements)
    filled = [part for part in parts if part.steps] or parts[:1]
    steps = [step for part in filled for step in part.steps]
    joined = Series(
        steps,
        [layout for part in filled for layout in part.layouts],
        np.concatenate([part.values for part in filled]),
        np.concatenate([part.magnitudes for part in filled]),
    ).at(sorted(set(steps)))
    joined.disagreements = disagreements
    return joined


def _join_ranks(layout: Layout, by_rank: dict[int, tuple[list[int], Any]]) -> Series:
    ranks = layout.ranks
    recorded = [set(by_rank[rank][0]) if rank in by_rank else set() for rank in ranks]
    steps = sorted(set.intersection(*recorded))
    disagreements = [(step, ranks) for step in sorted(set.union(*recorded).difference(steps))]
    if not steps:
        return Series([], [], np.zeros(0), np.zeros(0), disagreements)

    def join(mesh: Any, placements: tuple[str, ...]) -> tuple[Floats, Floats]:
        if not placements:
            own_steps, stored = by_rank[mesh]
            values = np.asarray(
                from_bfloat16_bits(stored) if layout.dtype == "bf16" else stored, np.float64
            )
            if own_steps != steps:
                values = values[[own_steps.index(step) for step in steps]]
            return values, np.abs(values)
        parts = [join(submesh, placements[1:]) for submesh in mesh]
        if len(parts) == 1:
            return parts[0]
        values, magnitudes = (list(column) for column in zip(*parts, strict=True))  # type: ignore[assignment]
        if placements[0] == "R":
            for submesh, other in zip(mesh[1:], values[1:], strict=True):
                for row in differing_rows(values[0], other):
                    pair = tuple(int(rank) for rank in (*np.ravel(mesh[0]), *np.ravel(submesh)))
                    disagreements.append((steps[row], pair))
            return parts[0]
        if placements[0].startswith("S"):
            dim = 1 + int(placements[0][1:])
            return np.concatenate(values, dim), np.concatenate(magnitudes, dim)
        reduce: Any = {"sum": np.sum, "avg": np.mean, "max": np.max}[placements[0]]
        return reduce(values, axis=0), reduce(magnitudes, axis=0)

    with np.errstate(invalid="ignore"):
        values, magnitudes = join(layout.mesh, layout.placements)
    return Series(steps, [layout] * len(steps), values, magnitudes, sorted(disagreements))


def differing_rows(left: Floats, right: Floats) -> list[int]:
    """The rows that are not equal, where NaN equals NaN."""
    if left.shape != right.shape:
        return list(range(len(left)))
    differs = left != right
    if not differs.any():
        return []
    differs &= ~(np.isnan(left) & np.isnan(right))
    return [int(row) for row in np.flatnonzero(differs.reshape(len(left), -1).any(axis=1))]
