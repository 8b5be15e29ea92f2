"""What a run did, as plain arrays: the ranks' records, joined into whole tensors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ampcheck import codec
from ampcheck.record.hyperparameters import Amp, ScalerSettings, UpdateRule
from ampcheck.record.probes import Probes
from ampcheck.record.sampling import sketch_role
from ampcheck.record.series import Floats, Segment, Series, join

Tensors = dict[str, dict[str, list[Segment]]]
"""One rank's segments, by role and then by name."""

STATE_ROLES = ("weight", "master", "moment1", "moment2")
"""At step s these hold the state before step s. So do "buffer" and any other optimizer state.

The other roles hold what step s computed:

raw: the gradient after the backward pass, still scaled and perhaps not yet reduced
micro0, micro1, ...: what each micro-batch added to it
gradient: the gradient as the optimizer receives it
drawn: the weights that lazy initialisation drew
output, output_grad: each layer's, at the watched step, with micro-batches in place of steps

A tensor that is only sampled has further roles, which `sampling` names.
"""


@dataclass
class ParameterSpec:
    """How one parameter should be placed and trained, computed independently of Paddle."""

    ranks: list[int]
    tp_dim: int | None
    keeps_fp32: bool
    """Whether it must stay in fp32 even at O2."""
    weight_decay: float = 0.0
    lr_factor: float = 1.0
    trainable: bool = True


@dataclass
class Setup:
    """The settings of a run, which do not change from step to step."""

    parameters: dict[str, ParameterSpec]
    learning_rate: float = 0.0
    clip_norm: float | None = None
    unmatched_patterns: list[str] = field(default_factory=list)
    first_step: int = 0
    rules: dict[str, UpdateRule] = field(default_factory=dict)
    """By parameter. This field and the following ones are read from the live objects."""
    scaler: ScalerSettings | None = None
    amp: Amp = field(default_factory=Amp)
    state_roles: list[str] = field(default_factory=list)
    """The kinds of state that the optimizers keep for each element of a parameter."""
    traits: frozenset[str] | None = None
    """What `traits_of` found in the layers, or None in a static graph."""

    @staticmethod
    def merged(setups: Sequence["Setup"]) -> "Setup":
        """Combine the ranks' setups. Under a pipeline schedule each knows only its own stage."""
        traits = [setup.traits for setup in setups if setup.traits is not None]
        return replace(
            setups[0],
            traits=frozenset().union(*traits) if traits else None,
            parameters={name: spec for setup in setups for name, spec in setup.parameters.items()},
            rules={name: rule for setup in setups for name, rule in setup.rules.items()},
            amp=next((setup.amp for setup in setups if setup.amp.level), setups[0].amp),
            state_roles=list(dict.fromkeys(role for setup in setups for role in setup.state_roles)),
        )


@dataclass
class RankTrace:
    """One rank's own observations. The first four lists have an entry for each step."""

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
    """The steps and parameters whose gradient was not zero after clear_grad."""
    computed: list[tuple[int, str, str, str]] = field(default_factory=list)
    """The step, kind, layer name and dtype of results that the model computed.

    The kinds are "softmax", "activation", "cross-entropy", "matmul" for the op of a linear or
    convolution layer, and "product" for any other matmul or convolution, for which AMP promises
    no dtype.
    """
    probes: Probes = field(default_factory=Probes)
    rates: dict[int, list[float]] = field(default_factory=dict)
    """By step, each optimizer's learning rate."""
    missing: dict[str, str] = field(default_factory=dict)
    """Evidence that could not be read from this version of Paddle, with the reason."""


@dataclass
class RankRecord:
    """What one rank sends back from a run."""

    setup: Setup
    rank: RankTrace
    tensors: Tensors


@dataclass
class ReplayRecord(RankRecord):
    noisy: list[RankRecord | None] = field(default_factory=list)
    """One for each draw of noise. A draw that another process made is None."""


@dataclass
class Trace:
    """A whole run. `tensors` is indexed by role (see STATE_ROLES) and then by name."""

    setup: Setup
    ranks: list[RankTrace]
    tensors: dict[str, dict[str, Series]]

    @classmethod
    def from_records(cls, by_rank: Sequence[object]) -> "Trace":
        """Join each rank's `RankRecord`, which may still be as `codec.decode` returns it."""
        records = codec.convert(by_rank, list[RankRecord])
        pieces: dict[str, dict[str, list[tuple[int, Segment]]]] = defaultdict(dict)
        for rank, record in enumerate(records):
            for role, by_name in record.tensors.items():
                for name, segments in by_name.items():
                    pieces[role].setdefault(name, []).extend((rank, part) for part in segments)
        return cls(
            Setup.merged([record.setup for record in records]),
            [record.rank for record in records],
            {
                role: {name: join(segments) for name, segments in by_name.items()}
                for role, by_name in pieces.items()
            },
        )

    def role(self, role: str) -> dict[str, Series]:
        return self.tensors.get(role, {})

    def sketched(self) -> "Trace":
        """Return a trace with each large tensor's sketch in place of its sample."""
        tensors = {role: dict(by_name) for role, by_name in self.tensors.items()}
        for role, by_name in tensors.items():
            for name, sketch in self.role(sketch_role(role)).items():
                if name in by_name:
                    by_name[name] = replace(sketch, whole_norms=by_name[name].whole_norms)
        return replace(self, tensors=tensors)

    def rates(self, name: str, steps: Sequence[int]) -> Floats:
        """Return the parameter's own learning rate at each of the steps."""
        rule, by_step = self.setup.rules[name], self.ranks[0].rates
        return np.array([by_step[step][rule.optimizer] * rule.lr_factor for step in steps])

    @property
    def state_roles(self) -> tuple[str, ...]:
        return ("weight", "master", *self.setup.state_roles)

    @property
    def missing(self) -> dict[str, str]:
        return {what: why for rank in self.ranks for what, why in rank.missing.items()}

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
