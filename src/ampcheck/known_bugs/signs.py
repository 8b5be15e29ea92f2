"""How a bug shows: in which cases, and by which findings.

A symptom reads only a finding's code and fields. Messages and the names of Paddle's functions
change without notice, so nothing here looks at them.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.checks.verdict import Finding, Verdict

Cases = Callable[[Case], bool]
Condition = Callable[[Finding, Verdict], bool]

DRIFT = ("loss/mismatch", "loss/validation")
WRONG_GRADIENTS = ("gradients/mismatch", "gradients/systematic", *DRIFT)
_STATE = ("gradient", "weight", "master", "moment1", "moment2")
# Once they part, the replay has one weight where the run has several, and so another loss.
REPLICAS_PART = (*(f"replicas/{what}" for what in (*_STATE, "loss")), "loss/forward")
COPIES_PART = (*(f"tied/{what}" for what in _STATE), "loss/forward")
NAN_WEIGHTS = (
    *("scaling/too-few-steps", "scaling/schedule", "loss/no-learning", "loss/forward"),
    "run/no-evidence",  # when no step is finite, a check has nothing to measure
    *("updates/weight", "updates/moment1", "updates/moment2", *WRONG_GRADIENTS),
)
_CHECKS_WITH_FLOORS = {"buffers", "fusion", "gradients", "loss"}
AUTO_PARALLEL = "paddle.distributed.auto_parallel.api"
SCALER = "paddle.amp.grad_scaler"
TENSOR_METHODS = "paddle.base.dygraph.tensor_patch_methods"


@dataclass(frozen=True)
class Symptom:
    codes: tuple[str, ...]
    holds: Condition

    def fits(self, finding: Finding, verdict: Verdict) -> bool:
        return finding.code in self.codes and self.holds(finding, verdict)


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
            step in (None, finding.step)
            and parameter in (None, finding.parameter)
            and facts.items() <= finding.facts.items()
            and (where is None or where(finding, verdict))
        )

    return Symptom(codes, holds)


def raised(*exceptions: str, inside: str = "", through: str = "", origin: str = "") -> Symptom:
    """One of these exceptions, from the C++ file `origin`.

    `inside` is the innermost module of Paddle's on the stack, and `through` any of them. A package
    stands for its modules.
    """

    def holds(finding: Finding, _: Verdict) -> bool:
        modules = _paddle_modules(finding)
        return (
            finding.facts.get("exception") in exceptions
            and str(finding.facts.get("origin", "")).startswith(origin)
            and _has(modules[-1:], inside)
            and _has(modules, through)
        )

    return Symptom(("run/raised",), holds)


def stopped(*through: str, by: Collection[str]) -> Symptom:
    """For a fault in a kernel or a collective, which each device reports in its own way.

    The ranks "hung", "died" or "raised" from C++, with all these modules on their stacks.
    """

    def holds(finding: Finding, _: Verdict) -> bool:
        is_native = finding.kind != "raised" or "origin" in finding.facts
        return is_native and all(_has(_paddle_modules(finding), module) for module in through)

    return Symptom(tuple(f"run/{kind}" for kind in by), holds)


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

    def explained(self, verdict: Verdict) -> list[Finding]:
        """The symptoms and their aftermath. Without a symptom there is no aftermath."""
        symptoms = [one for one in verdict.findings if self.symptom.fits(one, verdict)]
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


def has_bias(finding: Finding, verdict: Verdict) -> bool:
    return f"{(finding.parameter or '').rpartition('.')[0]}.bias" in verdict.layer_errors
