"""What checks are given, what they give back, and the arithmetic that they share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import numpy as np

from ampcheck.cases.case import Case
from ampcheck.cases.description import RunDescription
from ampcheck.cases.features import Word
from ampcheck.cases.recipe import Recipe
from ampcheck.checks.verdict import Facts, Finding
from ampcheck.record.trace import STATE_ROLES, Floats, Series, Trace

ROUNDOFF = {"fp64": 2.0**-53, "fp32": 2.0**-24, "fp16": 2.0**-11, "bf16": 2.0**-8}
_SUBNORMAL_ROUNDOFF = {"fp64": 1e-300, "fp32": 2.0**-126, "fp16": 2.0**-25, "bf16": 2.0**-126}

STEADIER = "Larger batches, fewer layers or trained weights make a model steadier"
CLOSER_LOOK = "closer look"
"""In `Evidence.unavailable`: a noisy replay that a verdict hangs on could not be had."""
_SATURATED = 0.25
"""Above this floor, errors no longer grow in step with the noise, so the floor is only a guess."""

T = TypeVar("T")


@dataclass(frozen=True)
class Measure:
    """The error of one kind that is nearest to its bound, and the share of that which it uses."""

    name: str
    error: float
    usage: float | None
    by_parameter: Mapping[str, float] = field(default_factory=dict)
    bound: float | None = None
    floor: float | None = None


@dataclass(frozen=True)
class Unchecked:
    """A part of a check that had nothing to measure, and that no verdict rests on."""

    name: str
    reason: str


@dataclass(frozen=True)
class Doubt:
    """Requests more noise samples before judging."""

    kind: Literal["steps", "all steps", "curve", "pinned"]
    steps: tuple[int, ...] = ()
    """The most doubtful first."""


Result = Finding | Measure | Unchecked | Doubt | str
Results = Iterator[Result]
"""A string is a note for the reader."""

Errors = dict[str, tuple[Sequence[int], Floats]]
"""For each parameter, steps and the error at each."""

Found = tuple[int, str, str] | tuple[int, str, str, Facts]
"""A step, a parameter, a message and perhaps its facts."""


@dataclass(frozen=True)
class Intent:
    """What a run asked Paddle for."""

    dtype: str = "fp32"
    level: str | None = None
    master_grad: bool = False
    sharding_stage: int = 0
    micro_batches: int = 1


@dataclass(frozen=True)
class Pinned:
    """A run whose last step recorded each layer's output, and replays that were given those."""

    run: Trace
    replay: Trace
    noisy: Sequence[Trace]


@dataclass(frozen=True)
class Evidence:
    """A user's script has no recipe, and may have no references."""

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
    closer: Sequence[Trace] = ()
    """More of them, with stronger noise, at the steps that were in doubt."""
    noisy_baselines: Sequence[Trace] = ()
    closer_baselines: Sequence[Trace] = ()
    """More of them, with stronger noise, if the curve still leaves its band."""
    pinned: Pinned | None = None
    own_steps: Trace | None = None
    """For an optimizer without a rule: its fp32 weights after each of the run's own updates."""
    unavailable: Mapping[str, str] = field(default_factory=dict)
    """Why a piece of evidence could not be had, by the name of its Need.

    For a script, that only costs the checks which need it. A case must have all its evidence.
    """

    @property
    def case(self) -> Case | None:
        """The run, if the suite's own loop trained it."""
        return self.run if isinstance(self.run, Case) else None

    @property
    def intent(self) -> Intent:
        run = self.run
        return Intent(run.dtype, run.level, run.mastergrad, run.zero, run.micro_batches)

    def sketched(self) -> "Evidence":
        """For a comparison that is linear, and so can take in every element of a large tensor."""
        return replace(
            self,
            trace=self.trace.sketched(),
            replay=self.replay and self.replay.sketched(),
            noisy=[run.sketched() for run in self.noisy],
            closer=[run.sketched() for run in self.closer],
        )

    def has(self, *words: Word) -> bool:
        """Return whether the run has any of these features."""
        return self.run.has(*words)

    def no_evidence(self, check: str, reason: str, code: str = "run/no-evidence") -> Finding:
        message = f"the {check} check lacks evidence, so a pass would prove too little: {reason}"
        return self.no_proof(code, message, {"check": check})

    def no_proof(self, code: str, message: str, facts: Facts | None = None) -> Finding:
        """An inconclusive finding. The message says what would settle it."""
        return replace(self.finding(code, message, facts=facts), inconclusive=True)

    def judge(
        self,
        code: str,
        bound: str,
        errors: Errors,
        what: str,
        floors: Mapping[str, Floats] | None = None,
        measure: str = "",
    ) -> Results:
        """Measure errors against a bound, and find the first that exceeds it. NaN exceeds all.

        A multiple of an error's floor takes the bound's place where it is larger.
        """
        worst: dict[str, float] = {}
        nearest: list[tuple[float, Facts]] = []
        beyond = []
        for name, (steps, values) in errors.items():
            if not len(steps):
                continue
            sizes = np.where(np.isnan(values), np.inf, values)
            columns = {"error": sizes, "bound": np.full(len(steps), self.bounds[bound])}
            if floors:
                multiples = self.bounds[f"{bound.removesuffix('_rtol')}_floors"] * floors[name]
                columns |= {"bound": np.maximum(columns["bound"], multiples), "floor": floors[name]}
            usage = list(map(share, sizes.tolist(), columns["bound"].tolist()))
            worst[name] = float(sizes.max())
            nearest.append((max(usage), _row(columns, int(np.argmax(usage)))))
            above = [
                (self._why_unsure(facts), steps[row], -sizes[row], name, facts)
                for row in np.flatnonzero(sizes > columns["bound"])
                for facts in [_row(columns, int(row))]
            ]
            beyond += sorted(above, key=lambda found: found[:2])[:1]
        if not worst:
            yield self.no_evidence(code.partition("/")[0], f"nothing to hold to the bound {bound}")
            return
        used, facts = max(nearest, key=lambda one: (one[0], one[1]["error"]))
        error, limit = float(facts["error"]), float(facts["bound"])
        floor = float(facts["floor"]) if floors else None
        yield Measure(measure or bound, error, used, worst, limit, floor)
        if beyond:
            unsure, step, size, name, facts = min(beyond, key=lambda found: found[:4])
            message = f"{what.format(-size)}; {limit_text(f'the bound {bound}', facts)}"
            facts["count"] = len(beyond)
            message += others(len(beyond)) + unsure
            finding = self.finding(code, message, step, name, facts=facts)
            yield replace(finding, inconclusive=bool(unsure))

    def _why_unsure(self, facts: Facts) -> str:
        """Return why an error above its bound may still be noise, or ""."""
        error, bound = float(facts["error"]), float(facts["bound"])
        if "floor" not in facts or np.isinf(error):
            return ""
        if reason := self.unavailable.get(CLOSER_LOOK):
            return f". It may be a unit that rounding flipped: {reason}. Make the run repeatable"
        if float(facts["floor"]) > _SATURATED and error < 2 * bound:
            return f". Noise this large cannot be told from a fault. {STEADIER}"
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
        """Without `ranks`, it names those that hold the parameter, or else all."""
        if ranks is None:
            spec = self.trace.setup.parameters.get(parameter or "")
            ranks = spec.ranks if spec else range(len(self.trace.ranks))
        check, kind = code.split("/")
        return Finding(
            check, kind, message, step, parameter or None, tuple(ranks), facts=facts or {}
        )

    def first_of(self, code: str, found: Sequence[Found]) -> Results:
        """One finding for the earliest of several."""
        if found:
            first = min(found, key=lambda one: one[0])
            step, name, message = first[:3]
            count = len({one[1] for one in found})
            facts = {**(first[3] if len(first) == 4 else {}), "count": count}
            yield self.finding(code, message + others(count), step, name, facts=facts)


def _row(columns: Mapping[str, Floats], row: int) -> Facts:
    return {name: float(values[row]) for name, values in columns.items()}


def given(value: T | None) -> T:
    """Evidence that the check has declared."""
    assert value is not None
    return value


def limit_text(name: str, facts: Facts) -> str:
    floor = f", and the floor {facts['floor']:.3g}" if "floor" in facts else ""
    return f"{name} is {facts['bound']:.3g}{floor}"


def state_roles(trace: Trace) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*STATE_ROLES, *trace.state_roles]))


def others(count: int) -> str:
    return f" ({count - 1} more like it)" if count > 1 else ""


def share(error: float, limit: float) -> float:
    return error / limit if limit else float("inf") if error else 0.0


def norms(values: Floats) -> Floats:
    """The norm of each step's tensor."""
    rows = values.reshape(len(values), int(np.prod(values.shape[1:])))
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))


def per_step(numbers: Sequence[float] | Floats, like: Floats) -> Floats:
    """One number a step, shaped to multiply tensors."""
    return np.reshape(np.asarray(numbers, np.float64), (-1,) + (1,) * (like.ndim - 1))


def rounding(magnitudes: Floats, dtype: str, terms: int = 0) -> Floats:
    """The most that one rounding to `dtype` can change numbers of these sizes, or their sketch."""
    return ROUNDOFF[dtype] * magnitudes + _SUBNORMAL_ROUNDOFF[dtype] * math.sqrt(terms or 1)


def in_roundings(actual: Floats, expected: Floats, unit: Floats) -> Floats:
    """Each step's error as a multiple of what rounding explains: about 1 in any dtype."""
    return norms(actual - expected) / norms(unit)


def coarsest(*series: Series) -> str:
    dtypes = {layout.dtype for one in series for layout in one.layouts}
    return max(dtypes, key=ROUNDOFF.__getitem__, default="fp32")


def shared_steps(*series: Series) -> list[int]:
    return sorted(set.intersection(*(set(one.steps) for one in series)))
