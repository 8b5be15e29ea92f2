"""How a check declares the runs that it applies to, the evidence it needs, and its stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from ampcheck.cases.features import Word
from ampcheck.checks.evidence import Evidence, Results
from ampcheck.record.trace import Trace

Judge = Callable[[Evidence], Results]


class Stage(IntEnum):
    """The order of findings. Causes come before their effects, so read the first one first."""

    PLACEMENT = auto()
    INPUTS = auto()
    DTYPES = auto()
    SETTINGS = auto()
    SCALING = auto()
    REDUCTION = auto()
    UPDATES = auto()
    REPLICAS = auto()
    FEATURES = auto()
    TWINS = auto()
    GRADIENTS = auto()
    LOSS = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Need:
    """Evidence without which a check is inconclusive."""

    name: str
    """Completes "there is no ...". `Evidence.unavailable` has the same keys."""
    is_met: Callable[[Evidence], bool]
    key: str = ""
    """Its name in `Trace.missing`."""

    def why_absent(self, evidence: Evidence) -> str:
        known = evidence.unavailable.get(self.name) or evidence.trace.missing.get(self.key)
        return known or f"no {self.name}"


@dataclass(frozen=True)
class Scope:
    """The runs that a check applies to. Any other run passes without it."""

    runs: str
    """Completes "only for ..."."""
    covers: Callable[[Evidence], bool]


@dataclass(frozen=True)
class Check:
    name: str
    judge: Judge
    needs: Sequence[Need]
    scopes: Sequence[Scope]
    stage: Stage
    absence_code: str

    def __call__(self, evidence: Evidence) -> Results:
        """Judge the evidence, or report the evidence that is missing."""
        if self.out_of_scope(evidence):
            return
        if reason := self.why_absent(evidence):
            yield evidence.no_evidence(self.name, reason, self.absence_code)
        else:
            yield from self.judge(evidence)

    def out_of_scope(self, evidence: Evidence) -> str | None:
        outside = (scope for scope in self.scopes if not scope.covers(evidence))
        return next((f"only for {scope.runs}" for scope in outside), None)

    def why_absent(self, evidence: Evidence) -> str:
        absent = (need for need in self.needs if not need.is_met(evidence))
        return ", ".join(dict.fromkeys(need.why_absent(evidence) for need in absent))


def declare(
    name: str, *terms: Need | Scope | Stage, absent: str = "run/no-evidence"
) -> Callable[[Judge], Check]:
    """Make a check of a function. `review` finds and runs every check in this package.

    `absent` is the code of the finding for missing evidence.
    """
    needs = [term for term in terms if isinstance(term, Need)]
    scopes = [term for term in terms if isinstance(term, Scope)]
    stage = next((term for term in terms if isinstance(term, Stage)), Stage.OTHER)
    return lambda judge: Check(name, judge, needs, scopes, stage, absent)


def has_tensors(trace: Trace, role: str) -> bool:
    return any(series.steps for series in trace.role(role).values())


def tensors(role: str) -> Need:
    return Need(f"{role} tensors", lambda evidence: has_tensors(evidence.trace, role), role)


def readable(key: str) -> Need:
    """Require evidence that is read through private names, which a new Paddle may lack."""
    return Need(f"readable {key}", lambda evidence: key not in evidence.trace.missing, key)


def probe(name: str) -> Need:
    """Require this field of `Probes` from every rank."""

    def is_met(evidence: Evidence) -> bool:
        return all(getattr(rank.probes, name) for rank in evidence.trace.ranks)

    return Need(f"{name} probe", is_met)


def twin(name: str) -> Need:
    return Need(f"{name} twin", lambda e: name in e.twins and bool(e.twins[name].steps))


def feature(word: Word) -> Scope:
    return Scope(f"cases with {word}", lambda e: e.case is not None and e.has(word))


CASES = Scope("the suite's cases", lambda evidence: evidence.case is not None)
AMP = Scope("runs with AMP", lambda evidence: evidence.run.level is not None)
STEPS = Need("steps", lambda evidence: bool(evidence.trace.steps))
BASELINE = Need("baseline", lambda e: e.baseline is not None and bool(e.baseline.losses))
REPLAY = Need("replay", lambda e: e.replay is not None and has_tensors(e.replay, "raw"))
FLOOR = Need(
    "noisy replay", lambda e: e.run.dtype == "fp32" or any(run.role("raw") for run in e.noisy)
)
"""Marks a check whose bound follows the measured noise. Only it may yield a `SampleRequest`."""
