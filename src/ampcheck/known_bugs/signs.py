"""A sign says in which runs a bug shows, and which findings it explains there."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import msgspec

from ampcheck.cases.description import RunDescription
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs import observed, traits
from ampcheck.thresholds import KNOWN_FACTOR_RTOL, KNOWN_VALUE_RTOL

_STATE = ("gradient", "weight", "master", "moment1", "moment2")
_LOSS_DRIFTS = ("loss/mismatch", "loss/validation")
_WRONG_GRADIENTS = ("gradients/mismatch", "gradients/systematic", *_LOSS_DRIFTS)
GROUPS = {
    "loss-drifts": _LOSS_DRIFTS,
    "wrong-gradients": _WRONG_GRADIENTS,
    # The fp32 replay has one weight where the run has several, so its loss differs too.
    "replicas-differ": (*(f"replicas/{role}" for role in (*_STATE, "loss")), "loss/forward"),
    "tied-copies-differ": (*(f"tied/{role}" for role in _STATE), "loss/forward"),
    "nan-weights": (
        *("scaling/too-few-steps", "scaling/stuck", "scaling/schedule"),
        *("loss/no-learning", "loss/forward"),
        "run/no-evidence",  # when no step is finite, a check has nothing to measure
        *("updates/weight", "updates/moment1", "updates/moment2", *_WRONG_GRADIENTS),
    ),
}
"""Names for several finding codes, for use in an aftermath."""

_CHECKS_WITH_FLOORS = {"buffers", "fusion", "gradients", "loss"}
_CODES_WITH_FACTORS = {"reduction/mismatch", "clipping/mismatch", "accumulation/mismatch"}
_ONE_RANK = {
    **dict.fromkeys(("dp", "tp", "pp", "ranks"), 1),
    **dict.fromkeys(("zero", "sp", "mastergrad", "schedule", "1f1b", "vpp"), 0),
}
_GPU_ERROR = r"\w+: .*(?i:nccl|cudnn|cuda error)"


class _Factors(NamedTuple):
    least: float
    most: float
    rest: float = 0.0


class Sign(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `[[signs]]` table of a bug.toml. docs/paddle-bugs.md explains the keys."""

    bug: str
    when: str = "True"
    certain: str | bool = True
    after_steps: int = 0
    by_chance: bool = False

    findings: tuple[str, ...] = ()
    step: int | None = None
    facts: dict[str, str | float] = {}
    where: str = "True"
    factors: str = ""
    rest: float = 0.0

    raises: str = ""
    gpu_errors: bool = False
    signal: str = ""
    hangs: bool = False
    inside: str = ""
    through: tuple[str, ...] = ()

    contracts: tuple[str, ...] = ()
    aftermath: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """Refuse a sign that would excuse more than its bug's own exception or value."""
        if not self.codes:
            raise ValueError("a sign needs `findings`, `raises`, `signal`, `hangs` or `contracts`")
        if any(code.startswith(("run/", "contracts/")) for code in self.findings):
            raise ValueError("a crash needs `raises`, `signal` or `hangs`; a contract, `contracts`")
        if self.raises and not re.match(r"\(?\w+: .{4}", self.raises):
            raise ValueError("`raises` needs the exception's type and message")
        if _CODES_WITH_FACTORS.intersection(self.findings) and not self.factors:
            raise ValueError("a wrong gradient needs its `factors`")
        if unknown := [name for name in self.aftermath if "/" not in name and name not in GROUPS]:
            raise ValueError(f"{unknown[0]!r} is neither a code nor one of {', '.join(GROUPS)}")

    @property
    def codes(self) -> tuple[str, ...]:
        """The codes of the findings that can be its symptom."""
        if self.contracts:
            return tuple(f"contracts/{name}" for name in self.contracts)
        crashes = {"run/raised": self.raises, "run/died": self.signal, "run/hung": self.hangs}
        return (*self.findings, *(code for code, is_listed in crashes.items() if is_listed))

    @property
    def aftermath_codes(self) -> set[str]:
        return {code for name in self.aftermath for code in GROUPS.get(name, [name])}

    @property
    def spoils_the_run(self) -> bool:
        """Whether other faults could go unnoticed in a run that shows it."""
        return bool(self.aftermath) or self.codes[0].startswith("run/")

    def hits(self, run: RunDescription) -> bool:
        """Return whether the run can show the sign."""
        return traits.may_hold(self.when, self._traits(run))

    def is_due(self, run: RunDescription) -> bool:
        """Return whether the run must show the sign. That is known only of built-in models."""
        known = self._traits(replace(run, observed_traits=None))
        return all(traits.surely_holds(str(test), known) for test in (self.when, self.certain))

    def is_beyond_noise(self, run: RunDescription) -> bool:
        """Return whether the symptom can be trusted while the noise floors are still rough."""
        checks = {code.partition("/")[0] for code in self.codes}
        return self.is_due(run) or not checks & _CHECKS_WITH_FLOORS

    def symptoms(
        self, verdict: Verdict, run: RunDescription, all_signs: Sequence["Sign"] = ()
    ) -> list[Finding]:
        """Return the findings that are this sign's own. `all_signs` are those that hit the run."""
        return [
            finding
            for finding in verdict.findings
            if self._matches(finding, verdict, run)
            and (not self.factors or self._has_factor(finding, verdict, run, all_signs))
        ]

    def consequences(self, symptoms: Sequence[Finding], verdict: Verdict) -> list[Finding]:
        """Return the findings of its aftermath, from the first symptom's step on.

        A lack of evidence concerns the whole run, whichever step it names.
        """
        start, codes = min(finding.step or 0 for finding in symptoms), self.aftermath_codes
        later = [f for f in verdict.findings if f.inconclusive or (f.step or 0) >= start]
        return [finding for finding in later if finding.code in codes]

    def _traits(self, run: RunDescription) -> traits.Traits:
        """Fleet has parallel code of its own, so only the signs that name it see its layout."""
        known = traits.of_run(run)
        return {**known, **_ONE_RANK} if known["fleet"] and "fleet" not in self.when else known

    def _matches(self, finding: Finding, verdict: Verdict, run: RunDescription) -> bool:
        if finding.code not in self.codes:
            return False
        if self.contracts:
            return self._explains_claims(finding, run)
        return (
            self.step in (None, finding.step)
            and self.facts.items() <= finding.facts.items()
            and traits.surely_holds(self.where, traits.of_finding(finding, verdict, run))
            and (finding.check != "run" or self._explains_crash(finding))
        )

    def _explains_crash(self, finding: Finding) -> bool:
        pattern = f"{self.raises}|{_GPU_ERROR}" if self.gpu_errors else self.raises
        if finding.kind == "raised" and not re.search(f"raised ({pattern})", finding.message):
            return False
        if finding.kind == "died" and finding.facts.get("signal") != self.signal:
            return False
        frames = str(finding.facts.get("stack", "")).split()
        modules = [frame.partition(":")[0] for frame in frames if frame.startswith("paddle.")]
        if self.inside and not _includes(modules[-1:], self.inside):
            return False
        return all(_includes(modules, package) for package in self.through)

    def _explains_claims(self, finding: Finding, run: RunDescription) -> bool:
        """Return whether each broken claim has the bug's exception or its recorded value."""
        broken = json.loads(str(finding.facts.get("broken", "[]")))
        setup = "-".join(filter(None, [run.layout, run.precision]))
        return bool(broken) and all(
            (self.raises and re.match(self.raises, result))
            or observed.breaks_claim(
                self.bug, f"{finding.kind}|{claim}", setup, result, KNOWN_VALUE_RTOL
            )
            for claim, result in broken
        )

    def _has_factor(
        self, finding: Finding, verdict: Verdict, run: RunDescription, all_signs: Sequence["Sign"]
    ) -> bool:
        """Return whether the gradient is off by this bug's factor, times any of other bugs'."""
        known = traits.of_finding(finding, verdict, run)
        others = {
            (sign.bug, sign.factor_range(known))
            for sign in all_signs
            if sign.bug != self.bug and sign.factors and finding.code in sign.codes
        }
        factor, rest = (float(finding.facts.get(fact, math.nan)) for fact in ("factor", "rest"))
        for chosen in itertools.product(*([other, _Factors(1, 1)] for _, other in others)):
            least, most, rests = zip(self.factor_range(known), *chosen, strict=True)
            lowest = math.prod(least) * (1 - KNOWN_FACTOR_RTOL)
            highest = math.prod(most) * (1 + KNOWN_FACTOR_RTOL)
            if lowest <= factor <= highest and rest <= sum(rests) + 2 * KNOWN_FACTOR_RTOL:
                return True
        return False

    def factor_range(self, known: traits.Traits) -> _Factors:
        least, most = cast(tuple[float, float], next(traits.values(self.factors, known)))
        return _Factors(least, most, self.rest)


def _includes(modules: Sequence[str], package: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for module in modules)
