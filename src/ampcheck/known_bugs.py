"""The registry of Paddle's known bugs. docs/paddle-bugs.md has their causes and reproducers."""

import importlib.metadata
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ampcheck.case import Case
from ampcheck.verdict import Finding, Verdict

_NO_LONGER = "no longer shows"
_DRIFT = ("loss/mismatch", "loss/validation")


@dataclass(frozen=True)
class KnownBug:
    id: str
    title: str
    hits: Callable[[Case], bool]
    symptom: str
    """A pattern for the finding that the bug explains, as the finding prints."""
    aftermath: Sequence[str] = ()
    """Codes of findings that must follow from the symptom, at its step or later."""
    versions: str = ">=3.2"
    """Close the range when Paddle fixes it. A development build counts as the newest."""
    is_certain: bool = True
    """Every case that it hits shows it, so a case that does not is news."""

    def applies(self, case: Case, version: str) -> bool:
        try:
            release = Version(version).base_version
        except InvalidVersion:
            release = "0.0.0"
        return self.hits(case) and ("999" if release == "0.0.0" else release) in SpecifierSet(
            self.versions
        )


def _has_new_numpy() -> bool:
    return Version(importlib.metadata.version("numpy")) >= Version("2.4.0.dev0")


KNOWN_BUGS = (
    KnownBug(
        "overflow-stays-on-stage",
        "An overflow on one pipeline stage never reaches the others",
        lambda case: case.pp > 1 and case.has("overflow"),
        r"\[scaling/not-skipped\]",
        ("scaling/schedule", "replicas/scale", *_DRIFT),
    ),
    KnownBug(
        "main-grad-not-unscaled",
        "With sharding stage 2 or 3 and master_grad, the scaler ignores main_grad",
        lambda case: case.zero >= 2 and case.mastergrad and case.dtype == "fp16",
        r"\[(reduction|clipping)/mismatch\]",
        ("gradients/mismatch", *_DRIFT),
    ),
    KnownBug(
        "scaler-raises-on-numpy-2.4",
        "GradScaler raises TypeError when it lowers the scale, with NumPy 2.4 or later",
        lambda case: case.has("overflow") and _has_new_numpy(),
        r"(?s)\[run/raised\].*TypeError.*grad_scaler\.py",
    ),
)


def explain(verdict: Verdict, case: Case, version: str, patches: Sequence[str] = ()) -> None:
    """Label the findings that a known bug explains. If that is all of them, so is the verdict."""
    bugs = [bug for bug in KNOWN_BUGS if bug.applies(case, version) and bug.id not in patches]
    was_judged = verdict.verdict != "error"
    for bug in bugs:
        symptoms = [finding for finding in verdict.findings if re.match(bug.symptom, str(finding))]
        verdict.findings = [
            replace(finding, known_bug=finding.known_bug or bug.id)
            if finding in symptoms or _follows(finding, symptoms, bug)
            else finding
            for finding in verdict.findings
        ]
        if not symptoms and bug.is_certain and was_judged and not patches and not verdict.findings:
            verdict.notes.append(
                f"Known bug {bug.id} {_NO_LONGER} in Paddle {version}: if it is fixed, close its "
                "range of versions in known_bugs.py."
            )
    if verdict.findings and all(finding.known_bug for finding in verdict.findings):
        verdict.verdict = "known-bug"


def fixed_bug_notes(verdicts: Iterable[Verdict]) -> list[str]:
    return sorted({note for verdict in verdicts for note in verdict.notes if _NO_LONGER in note})


def _follows(finding: Finding, symptoms: list[Finding], bug: KnownBug) -> bool:
    is_later = any((finding.step or 0) >= (symptom.step or 0) for symptom in symptoms)
    return finding.code in bug.aftermath and is_later
