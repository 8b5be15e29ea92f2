"""The input and the results of a check, and the arithmetic that checks share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from ampcheck import thresholds
from ampcheck.cases.case import Case
from ampcheck.cases.description import RunDescription
from ampcheck.cases.features import Word
from ampcheck.cases.recipe import Recipe
from ampcheck.checks.verdict import Facts, Finding
from ampcheck.record.series import Floats, Series, norms
from ampcheck.record.trace import STATE_ROLES, Trace
from ampcheck.tolerances import FLOORS

ROUNDOFF = {"fp64": 2.0**-53, "fp32": 2.0**-24, "fp16": 2.0**-11, "bf16": 2.0**-8}
_SUBNORMAL_ROUNDOFF = {"fp64": 1e-300, "fp32": 2.0**-126, "fp16": 2.0**-25, "bf16": 2.0**-126}

HOW_TO_LOWER_NOISE = "Larger batches, fewer layers or trained weights lower the noise"
EXTRA_SAMPLES = "extra noise samples"
"""The key in `Evidence.unavailable` for extra noisy replays that failed."""
PINNED_REPLAY = "pinned replay"
"""The key in `Evidence.unavailable` for a pinned replay that failed."""

T = TypeVar("T")


@dataclass(frozen=True)
class Measure:
    """The error of one kind that is nearest to its bound. `usage` is the error over the bound."""

    name: str
    error: float
    usage: float | None
    by_parameter: Mapping[str, float] = field(default_factory=dict)
    bound: float | None = None
    floor: float | None = None


@dataclass(frozen=True)
class Unchecked:
    """A part of a check that had nothing to measure. It does not affect the verdict."""

    name: str
    reason: str


@dataclass(frozen=True)
class SampleRequest:
    """Requests more noise samples before judging."""

    kind: Literal["steps", "all steps", "curve", "pinned", "moved pins"]
    steps: tuple[int, ...] = ()
    """The steps to sample, starting with the one furthest above its bound."""


Result = Finding | Measure | Unchecked | SampleRequest | str
Results = Iterator[Result]
"""A string is a note for the reader."""

Errors = dict[str, tuple[Sequence[int], Floats]]
"""For each parameter, steps and the error at each."""

Found = tuple[int, str, str] | tuple[int, str, str, Facts]
"""A step, a parameter, a message and perhaps its facts."""


class _Sample(NamedTuple):
    """One parameter's error at one step, and its limit."""

    name: str
    step: int
    error: float
    bound: float
    floor: float | None

    @property
    def usage(self) -> float:
        return self.error / self.bound if self.bound else math.inf if self.error else 0.0


@dataclass(frozen=True)
class Pinned:
    """A run that recorded each layer's output at its last step, and replays forced to match."""

    run: Trace
    replay: Trace
    noisy: Sequence[Trace]
    moved: Sequence[Trace] = ()
    """With noise on the pinned values too, which flips the units between two layers' outputs."""


@dataclass(frozen=True)
class Evidence:
    """A run and its references. A user's script has no recipe, and may have no references."""

    run: RunDescription
    recipe: Recipe | None
    bounds: Mapping[str, float]
    trace: Trace
    baseline: Trace | None = None
    """The fp32 run from the same weights and batches: its losses and initial weights."""
    replay: Trace | None = None
    """The fp32 gradients, as role "raw", at the weights that `trace` had at each step."""
    twins: Mapping[str, Trace] = field(default_factory=dict)
    """Other runs that this one must match, by the feature that asks for them."""
    noisy: Sequence[Trace] = ()
    """Replays under the noise of one half-precision rounding. They may skip steps."""
    extra_noisy: Sequence[Trace] = ()
    """More replays, with stronger noise, at the steps that were above a bound."""
    noisy_baselines: Sequence[Trace] = ()
    """Whole fp32 trainings with noise, if the loss curve leaves its band."""
    extra_baselines: Sequence[Trace] = ()
    """More trainings, with stronger noise, if the curve still leaves its band."""
    pinned: Pinned | None = None
    own_steps: Trace | None = None
    """For an optimizer without a rule: its fp32 weights after each of the run's own updates."""
    unavailable: Mapping[str, str] = field(default_factory=dict)
    """Why a piece of evidence is missing, by the name of its `Need`."""

    @property
    def case(self) -> Case | None:
        """The run, if the suite's own loop trained it."""
        return self.run if isinstance(self.run, Case) else None

    def sketched(self) -> "Evidence":
        """Replace samples with sketches, which cover every element but suit only linear checks."""
        return replace(
            self,
            trace=self.trace.sketched(),
            replay=self.replay and self.replay.sketched(),
            noisy=[run.sketched() for run in self.noisy],
            extra_noisy=[run.sketched() for run in self.extra_noisy],
        )

    def has(self, *words: Word) -> bool:
        """Return whether the run has any of these features."""
        return self.run.has(*words)

    def no_evidence(self, check: str, reason: str, code: str = "run/no-evidence") -> Finding:
        message = f"the {check} check lacks evidence, so a pass would prove too little: {reason}"
        return self.no_proof(code, message, {"check": check})

    def no_proof(
        self, code: str, message: str, facts: Facts | None = None, step: int | None = None
    ) -> Finding:
        """Return an inconclusive finding. Its message says what would settle it."""
        return replace(self.finding(code, message, step, facts=facts), inconclusive=True)

    def judge(
        self,
        code: str,
        bound: str,
        errors: Errors,
        what: str,
        floors: Mapping[str, Floats] | None = None,
        measure: str = "",
    ) -> Results:
        """Measure errors against the tolerance named `bound`, and report the first above it.

        `what` is the message, with a field for the error. Where a multiple of an error's floor is
        larger than the tolerance, it is the limit. NaN exceeds every limit.
        """
        least, samples = self.bounds[bound], list[_Sample]()
        worst: dict[str, float] = {}
        for name, (steps, values) in errors.items():
            for row, error in enumerate(np.where(np.isnan(values), np.inf, values).tolist()):
                floor = float(floors[name][row]) if floors else None
                limit = least if floor is None else max(least, self.bounds[FLOORS[bound]] * floor)
                samples.append(_Sample(name, steps[row], error, limit, floor))
                worst[name] = max(error, worst.get(name, error))
        if not samples:
            yield self.no_evidence(code.partition("/")[0], f"no {bound} error could be measured")
            return
        top = max(samples, key=lambda sample: (sample.usage, sample.error))
        yield Measure(measure or bound, top.error, top.usage, worst, top.bound, top.floor)
        if above := [sample for sample in samples if sample.error > sample.bound]:
            # Report a sure error before an unsure one, then the earliest, then the largest.
            first = min(above, key=lambda s: (self._why_unsure(s), s.step, -s.error, s.name))
            count, unsure = len({sample.name for sample in above}), self._why_unsure(first)
            facts: Facts = {"error": first.error, "bound": first.bound}
            facts |= {} if first.floor is None else {"floor": first.floor}
            facts |= {"measure": measure} if measure else {}
            message = (
                f"{what.format(first.error)}; {limit_text(facts)} (`{bound}` in the tolerances)"
            )
            message, facts["count"] = message + and_more(count) + unsure, count
            finding = self.finding(code, message, first.step, first.name, facts=facts)
            yield replace(finding, inconclusive=bool(unsure))

    def _why_unsure(self, sample: _Sample) -> str:
        """Return why an error above its bound may still be noise, or ""."""
        if sample.floor is None or math.isinf(sample.error):
            return ""
        if reason := self.unavailable.get(EXTRA_SAMPLES):
            return f". It may be a unit that rounding flipped: {reason}. Make the run repeatable"
        if sample.floor > thresholds.SATURATED_FLOOR and sample.usage < thresholds.SATURATED_MARGIN:
            return f". Noise this large cannot be told from a fault. {HOW_TO_LOWER_NOISE}"
        return ""

    def finding(
        self,
        code: str,
        message: str,
        step: int | None = None,
        parameter: str | None = None,
        ranks: Sequence[int] | None = None,
        facts: Facts | None = None,
    ) -> Finding:
        """Build a finding. `ranks` defaults to those that hold the parameter, or to all ranks."""
        if ranks is None:
            spec = self.trace.setup.parameters.get(parameter or "")
            ranks = spec.ranks if spec else range(len(self.trace.ranks))
        check, kind = code.split("/")
        return Finding(
            check, kind, message, step, parameter or None, tuple(ranks), facts=facts or {}
        )

    def first_of(self, code: str, found: Sequence[Found]) -> Results:
        """Yield one finding, for the earliest of `found`, which counts the others."""
        if found:
            first = min(found, key=lambda entry: entry[0])
            step, name, message = first[:3]
            count = len({entry[1] for entry in found})
            facts = {**(first[3] if len(first) == 4 else {}), "count": count}
            yield self.finding(code, message + and_more(count), step, name, facts=facts)


def given(value: T | None) -> T:
    """Return `value`, which the check has declared as a need, without None in its type."""
    assert value is not None
    return value


def limit_text(facts: Facts) -> str:
    floor = f", and the noise floor is {facts['floor']:.3g}" if "floor" in facts else ""
    return f"the limit is {facts['bound']:.3g}{floor}"


def state_roles(trace: Trace) -> tuple[str, ...]:
    """Return the roles of the weights and the optimizer's state, always including Adam's."""
    return tuple(dict.fromkeys([*STATE_ROLES, *trace.state_roles]))


def and_more(count: int) -> str:
    return f" ({count - 1} more like it)" if count > 1 else ""


def per_step(numbers: Sequence[float] | Floats, like: Floats) -> Floats:
    """Reshape one number for each step, so that it broadcasts against `like`."""
    return np.reshape(np.asarray(numbers, np.float64), (-1,) + (1,) * (like.ndim - 1))


def rounding(magnitudes: Floats, dtype: str, terms: int = 0) -> Floats:
    """Return the largest error of one rounding to `dtype` for these magnitudes, or their sketch."""
    return ROUNDOFF[dtype] * magnitudes + _SUBNORMAL_ROUNDOFF[dtype] * math.sqrt(terms or 1)


def in_roundings(actual: Floats, expected: Floats, unit: Floats) -> Floats:
    """Return each step's error in units of one rounding. A correct result gives about 1."""
    return norms(actual - expected) / norms(unit)


def coarsest(*series: Series) -> str:
    """Return the least precise dtype that any of these tensors had."""
    dtypes = {layout.dtype for rows in series for layout in rows.layouts}
    return max(dtypes, key=ROUNDOFF.__getitem__, default="fp32")


def shared_steps(*series: Series) -> list[int]:
    return sorted(set.intersection(*(set(rows.steps) for rows in series)))
