"""How a bug shows: in which cases, and by which findings.

A bug excuses only its own exception or its own wrong value, and `Symptom` refuses to say less.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs import observed

Cases = Callable[[Case], bool]
Condition = Callable[[Finding, Verdict], bool]

DRIFT = ("loss/mismatch", "loss/validation")
WRONG_GRADIENTS = ("gradients/mismatch", "gradients/systematic", *DRIFT)
_STATE = ("gradient", "weight", "master", "moment1", "moment2")
# Once they part, the replay has one weight where the run has several, and so another loss.
REPLICAS_PART = (*(f"replicas/{what}" for what in (*_STATE, "loss")), "loss/forward")
COPIES_PART = (*(f"tied/{what}" for what in _STATE), "loss/forward")
NAN_WEIGHTS = (
    *("scaling/too-few-steps", "scaling/stuck", "scaling/schedule"),
    *("loss/no-learning", "loss/forward"),
    "run/no-evidence",  # when no step is finite, a check has nothing to measure
    *("updates/weight", "updates/moment1", "updates/moment2", *WRONG_GRADIENTS),
)
_CHECKS_WITH_FLOORS = {"buffers", "fusion", "gradients", "loss"}
AUTO_PARALLEL = "paddle.distributed.auto_parallel.api"
SCALER = "paddle.amp.grad_scaler"
TENSOR_METHODS = "paddle.base.dygraph.tensor_patch_methods"
NO_MEMORY = r"RuntimeError: .*(Tensor holds no memory|Tensor's dimension is out of bound)"
MIXED_DTYPES = r"RuntimeError: .*got mixed dtypes|ValueError: .*The type of data we are"
RANKS_DISAGREE = r"RuntimeError: .*The ranks disagree"
_FROM_A_GPU = r"\w+: .*(?i:nccl|cudnn|cuda error)"
_MULTIPLES = {"reduction/mismatch", "clipping/mismatch", "accumulation/mismatch"}
_SLACK = 0.02
"""For the rounding of a half type, in a factor."""
_CONTRACT_TOLERANCE = 0.005


class Factors(NamedTuple):
    """What a bug multiplies a gradient by."""

    least: float
    most: float
    rest: float = 0.0
    """The share of the result that may be no multiple of the right gradient."""


FactorsOf = Callable[[Case, Verdict], Factors]


@dataclass(frozen=True)
class Symptom:
    codes: tuple[str, ...]
    holds: Condition
    error: str = ""
    """A pattern for the exception, as "Type: message"."""
    factors: FactorsOf | None = None

    def __post_init__(self) -> None:
        if "run/raised" in self.codes and not re.match(r"\(?\w+: .{4}", self.error):
            raise ValueError("a symptom that is an exception needs its type and message")
        if _MULTIPLES.intersection(self.codes) and not self.factors:
            raise ValueError("a symptom that is a wrong gradient needs its factors")

    def fits(self, finding: Finding, verdict: Verdict, bug: str = "") -> bool:
        """All but the factors, which depend on the other bugs of the case."""
        if finding.code not in self.codes or not self.holds(finding, verdict):
            return False
        if finding.check == "contracts":
            broken = json.loads(str(finding.facts.get("broken", "[]")))
            return bool(broken) and all(self._is_own(bug, finding.kind, *row) for row in broken)
        is_error = re.search(f"raised ({self.error})", finding.message)
        return finding.code != "run/raised" or bool(is_error)

    def _is_own(self, bug: str, experiment: str, claim: str, got: str) -> bool:
        if self.error and re.match(self.error, got):
            return True
        return observed.is_recorded(bug, f"{experiment}|{claim}", got, _CONTRACT_TOLERANCE)


def times(
    *codes: str, factors: FactorsOf, step: int | None = None, parameter: str | None = None
) -> Symptom:
    """A gradient that is the right one times these factors."""
    return Symptom(codes, _has_fields(step, parameter), factors=factors)


def _is_multiple(finding: Finding, own: Factors, others: Sequence[Factors]) -> bool:
    """Any of the other bugs may have multiplied the same gradient."""
    factor, rest = (float(finding.facts.get(fact, math.nan)) for fact in ("factor", "rest"))
    for chosen in itertools.product(*([other, Factors(1, 1)] for other in others)):
        least, most, rests = zip(own, *chosen, strict=True)
        is_within = math.prod(least) * (1 - _SLACK) <= factor <= math.prod(most) * (1 + _SLACK)
        if is_within and rest <= sum(rests) + 2 * _SLACK:
            return True
    return False


def breaks(*experiments: str, error: str = "") -> Symptom:
    """Each broken claim of a contract got this exception, or the value recorded for the bug."""
    return Symptom(tuple(f"contracts/{name}" for name in experiments), _has_fields(), error)


def _has_fields(step: int | None = None, parameter: str | None = None) -> Condition:
    return lambda finding, _: (
        step in (None, finding.step) and parameter in (None, finding.parameter)
    )


def found(
    *codes: str,
    step: int | None = None,
    parameter: str | None = None,
    where: Condition | None = None,
    **facts: str | float,
) -> Symptom:
    """A finding with one of these codes, and with every field and fact that is given."""

    def holds(finding: Finding, verdict: Verdict) -> bool:
        return (
            _has_fields(step, parameter)(finding, verdict)
            and facts.items() <= finding.facts.items()
            and (where is None or where(finding, verdict))
        )

    return Symptom(codes, holds)


def raised(error: str, inside: str = "", through: str = "") -> Symptom:
    """An exception that matches the pattern `error`.

    `inside` is the innermost module of Paddle's on the stack, and `through` any of them. A package
    stands for its modules.
    """

    def holds(finding: Finding, _: Verdict) -> bool:
        modules = _paddle_modules(finding)
        return _has(modules[-1:], inside) and _has(modules, through)

    return Symptom(("run/raised",), holds, error)


def stopped(*through: str, error: str = "", signal: str = "", hangs: bool = False) -> Symptom:
    """For a fault in a kernel or a collective, with all these modules on the ranks' stacks.

    CPU ranks raise `error`. A GPU's libraries have messages of their own for it.
    """

    def holds(finding: Finding, _: Verdict) -> bool:
        is_own = finding.kind != "died" or finding.facts.get("signal") == signal
        return is_own and all(_has(_paddle_modules(finding), module) for module in through)

    ways = {"run/raised": error, "run/died": signal, "run/hung": hangs}
    codes = tuple(code for code, is_own in ways.items() if is_own)
    return Symptom(codes, holds, error and f"{error}|{_FROM_A_GPU}")


def _paddle_modules(finding: Finding) -> list[str]:
    frames = str(finding.facts.get("stack", "")).split()
    return [frame.partition(":")[0] for frame in frames if frame.startswith("paddle.")]


def _has(modules: list[str], wanted: str) -> bool:
    return not wanted or any(f"{module}.".startswith(f"{wanted}.") for module in modules)


@dataclass(frozen=True)
class Sign:
    """One way in which a bug shows."""

    hits: Cases
    symptom: Symptom
    aftermath: Collection[str] = ()
    """Codes of findings that follow from the symptom, at its step or later."""
    certain: Cases | bool = True
    """Those of the cases that must show it, so that one which does not is news."""
    after_steps: int = 0
    """A run no longer than this need not show it."""

    def is_due(self, case: Case) -> bool:
        return self.hits(case) and (self.certain(case) if callable(self.certain) else self.certain)

    @property
    def spoils_the_run(self) -> bool:
        """Other faults could hide behind it."""
        return bool(self.aftermath) or self.symptom.codes[0].startswith("run/")

    def is_beyond_noise(self, case: Case) -> bool:
        """Whether its symptom can be believed at the first look, when floors are still rough."""
        checks = {code.partition("/")[0] for code in self.symptom.codes}
        return self.is_due(case) or not checks & _CHECKS_WITH_FLOORS

    def explained(
        self, verdict: Verdict, bug: str, case: Case, others: Sequence["Sign"] = ()
    ) -> list[Finding]:
        """The symptoms and their aftermath. Without a symptom there is no aftermath.

        `others` are the signs of the case's other bugs.
        """
        symptoms = [each for each in verdict.findings if self.symptom.fits(each, verdict, bug)]
        if symptoms and (factors := self.symptom.factors):
            alike = {o.symptom.factors for o in others if symptoms[0].code in o.symptom.codes}
            own, more = factors(case, verdict), [of(case, verdict) for of in alike if of]
            symptoms = [finding for finding in symptoms if _is_multiple(finding, own, more)]
        if not symptoms:
            return []
        start = min(finding.step or 0 for finding in symptoms)
        later = [finding for finding in verdict.findings if (finding.step or 0) >= start]
        return symptoms + [finding for finding in later if finding.code in self.aftermath]


def in_the_twin(hits: Cases, certain: bool = False) -> Sign:
    """A dygraph bug in a static case: only the dygraph run that it is compared with goes wrong."""
    return Sign(
        lambda case: case.has("static") and hits(case.without("static")),
        found("static/loss", "static/gradient"),
        certain=certain,
    )


def is_tied(case: Case) -> bool:
    return case.has("tied") or (case.model in MODELS and "tied" in MODELS[case.model].always)


def is_own_model(case: Case) -> bool:
    return case.model not in MODELS


def is_mlp(case: Case) -> bool:
    return case.model == "mlp"


def stays_half(finding: Finding, _: Verdict) -> bool:
    return finding.facts.get("wanted") == "fp32" and finding.facts.get("found") in ("fp16", "bf16")


def has_bias(finding: Finding, verdict: Verdict) -> bool:
    return f"{(finding.parameter or '').rpartition('.')[0]}.bias" in verdict.layer_errors
