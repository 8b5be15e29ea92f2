"""The counts and groupings that the terminal, the Markdown and the page all show."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs import BUGS_BY_ID

_OUTCOME_WORDS = {
    "fail": ("failed", "failed"),
    "error": ("error", "errors"),
    "inconclusive": ("inconclusive", "inconclusive"),
    "pass": ("passed", "passed"),
    "fixed": ("passed with a fix", "passed with a fix"),
    "known-bug": ("with a known bug", "with known bugs"),
    "skip": ("skipped", "skipped"),
}
_BEST_TO_WORST = ("skip", "pass", "known-bug", "inconclusive", "fail", "error")
_LEADING_FINDINGS = 3
_REMARKS = ("fp16 headroom", "Gradients were compared at")


def severity(case: Verdict) -> int:
    """Return a sort key that is highest for the worst outcome."""
    return _BEST_TO_WORST.index(case.verdict)


def count_outcomes(cases: Iterable[Verdict]) -> str:
    """Return a text such as "1 failed, 80 passed, 3 skipped"."""
    counts: Counter[str] = Counter(
        "fixed" if case.verdict == "pass" and BUGS_BY_ID.keys() & case.patches else case.verdict
        for case in cases
    )
    parts = [
        f"{counts[outcome]} {words[counts[outcome] > 1]}"
        for outcome, words in _OUTCOME_WORDS.items()
        if counts[outcome]
    ]
    return ", ".join(parts) or "no cases"


def failures(cases: Iterable[Verdict]) -> list[Verdict]:
    return [case for case in cases if case.verdict in ("fail", "error")]


def inconclusive(cases: Iterable[Verdict]) -> list[Verdict]:
    return [case for case in cases if case.verdict == "inconclusive"]


def problems(cases: Sequence[Verdict]) -> list[Verdict]:
    """Return the cases that keep a run from passing, failures first."""
    return [*failures(cases), *inconclusive(cases)]


def ordered_findings(case: Verdict) -> list[Finding]:
    """Return the faults first, then missing evidence, and last what known bugs explain.

    A known bug fails a script, so there its findings keep their place.
    """
    if case.kind == "script":
        return case.findings
    return sorted(case.findings, key=lambda found: (bool(found.known_bug), found.inconclusive))


def leading_findings(case: Verdict) -> list[Finding]:
    """Return the few findings that are shown ahead of the diagnosis and the command.

    If a culprit was found, the first finding names it and the others follow from it.
    """
    findings = ordered_findings(case)
    causes = [finding for finding in findings if not finding.known_bug or case.kind == "script"]
    return (causes or findings)[: 1 if case.culprit else _LEADING_FINDINGS]


def diagnosis_and_remarks(case: Verdict) -> tuple[list[str], list[str]]:
    """Split the notes into those that may explain a failure, and those that any run has."""
    remarks = [note for note in case.notes if note.startswith(_REMARKS)]
    return [note for note in case.notes if note not in remarks], remarks


def was_judged(case: Verdict) -> bool:
    """Whether checks ran on the case. After a crash or a hang they did not, known bug or not."""
    if case.verdict == "known-bug":
        return all(finding.check != "run" for finding in case.findings)
    return case.verdict in ("pass", "fail")


def worst_bound(case: Verdict) -> tuple[str, float]:
    """Return the bound with the highest error/bound ratio, and that ratio. NaN is highest."""
    return max(
        case.usage.items(), key=lambda item: (math.isnan(item[1]), item[1]), default=("", 0.0)
    )


def closest_to_bounds(cases: Iterable[Verdict], count: int) -> list[Verdict]:
    passed = [case for case in cases if case.verdict == "pass" and case.usage]
    return sorted(passed, key=lambda case: (-worst_bound(case)[1], case.case))[:count]


def known_bugs(case: Verdict) -> list[str]:
    return list(dict.fromkeys(f.known_bug for f in case.findings if f.known_bug))


def cases_by_known_bug(cases: Iterable[Verdict]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for case in cases:
        for bug in known_bugs(case):
            groups[bug].append(case.case)
    return dict(sorted(groups.items()))


def cases_by_skip_reason(cases: Iterable[Verdict]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for case in cases:
        if case.verdict == "skip":
            groups[case.notes[0] if case.notes else "no reason given"].append(case.case)
    return dict(sorted(groups.items()))


def abridge(names: Sequence[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def short_commit(commit: str) -> str:
    """Shorten a hash. Any other name of a commit stays whole."""
    return re.sub(r"\b([0-9a-f]{10})[0-9a-f]+", r"\1", commit)


def percent(share: float) -> str:
    if not math.isfinite(share):
        return str(share)
    if share != 1 and round(share * 100) == 100:  # never rounded to 100%, which is the limit
        return f"{(math.floor if share < 1 else math.ceil)(share * 1000) / 10:.1f}%"
    return f"{share:.0%}" if abs(share) < 100 else f"{share:.3g}x"
