"""Compares the head's verdicts with the base's: what got worse, and which numbers changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.report import digest

FAILS_ON_BASE = "it fails in the same way on the base"


@dataclass
class Numbers:
    """Whether two runs gave the same losses, gradients and weights."""

    same: list[str] = field(default_factory=list)
    changed: dict[str, str] = field(default_factory=dict)
    """The first value that differs, by case."""

    def add(self, base: Verdict, head: Verdict) -> None:
        if difference := first_difference(base, head):
            self.changed[head.case] = difference
        elif head.digests:
            self.same.append(head.case)

    def lines(self, shown: int = 5) -> list[str]:
        total = len(self.same) + len(self.changed)
        if not total:
            return ["Numbers: none were compared."]
        if not self.changed:
            return [f"Numbers: the same to the bit in {total} of {total} cases."]
        details = [f"  {case}: first at {where}" for case, where in self.changed.items()]
        return [f"Numbers: changed in {len(self.changed)} of {total} cases.", *details[:shown]]


def first_difference(base: Verdict, head: Verdict) -> str:
    for name in (*base.digests, *head.digests):
        if base.digests.get(name) != head.digests.get(name):
            is_in_both = name in base.digests and name in head.digests
            return name if is_in_both else f"{name} (in only one run)"
    return ""


def pairs(base: Sequence[Verdict], head: Sequence[Verdict]) -> list[tuple[Verdict, Verdict]]:
    """Pair one test's verdicts by name. A test that crashes may give other names, or fewer."""
    before, after = ({verdict.case: verdict for verdict in side} for side in (base, head))
    worst = max(base, key=digest.severity)
    found = [(before.get(name, worst), verdict) for name, verdict in after.items()]
    if not digest.failures(head):
        lost = [name for name in before if name not in after]
        found += [(before[n], Verdict(n, "skip", notes=["it gave no verdict"])) for n in lost]
    return found


def are_comparable(base: Verdict, head: Verdict) -> bool:
    """Whether a difference in numbers would come from the change, not from different fixes."""
    return set(base.patches) == set(head.patches) or base.digests == head.digests


def judge_against_base(base: Verdict, head: Verdict, needs_same_numbers: bool = False) -> Verdict:
    """Return the head's verdict relative to the base: it fails only if it got worse."""
    if digest.failures([head]):
        if digest.failures([base]) and not _has_new_failure(base, head):
            return _failed_on_both(base, head)
        return replace(head, notes=[f"On the base: {base.verdict}.", *head.notes])
    what = _regression(base, head) or _worse_result(base, head)
    findings = [Finding("pr", "regressed", what)] if what else []
    lost = [name for name in base.patches if name not in head.patches]
    if unfixed := [bug for bug in digest.known_bugs(head) if bug in lost]:
        message = (
            f"the suite's fix for {', '.join(unfixed)} does not fit the changed code, so what "
            "that bug hides was not tested. Update the fix in ampcheck, or fix the bug in Paddle."
        )
        findings.append(Finding("pr", "fix-lost", message, inconclusive=True))
    elif needs_same_numbers and not are_comparable(base, head):
        message = "the base and the head needed different fixes, so no numbers were compared"
        findings.append(Finding("pr", "ran-unlike", message, inconclusive=True))
    elif needs_same_numbers and (difference := first_difference(base, head)):
        findings.append(Finding("pr", "numbers-changed", f"the first to differ is {difference}"))
    return conclude(replace(head, findings=findings + head.findings)) if findings else head


def _failed_on_both(base: Verdict, head: Verdict) -> Verdict:
    """Excuse only the very same failure: a different one could hide a new fault."""
    before, after = ({str(f).partition("\n")[0] for f in side.findings} for side in (base, head))
    if (base.verdict, base.digests) == (head.verdict, head.digests) and after <= before:
        return replace(head, verdict="skip", notes=[FAILS_ON_BASE, *head.notes])
    message = (
        "it fails on the base too, but with other numbers or findings, so the change may have "
        "made it worse. Fix the failure on the base first."
    )
    gap = Finding("pr", "fails-on-base", message, inconclusive=True)
    verdict = replace(head, findings=[gap, *head.findings])
    return conclude(verdict, is_excused=lambda finding: finding is not gap)


def _has_new_failure(base: Verdict, head: Verdict) -> bool:
    """New kinds of finding count only if the base was judged, since a crash hides them."""
    before, after = ({f.code for f in side.findings if not f.known_bug} for side in (base, head))
    return bool(_worse_result(base, head) or (digest.was_judged(base) and after - before))


def _regression(base: Verdict, head: Verdict) -> str:
    if base.verdict == "skip":
        return ""
    if head.verdict == "skip":
        return f"it ran on the base, and is now skipped: {' '.join(head.notes[:1])}"
    # A case gets a fix only after meeting its bug, so an applied fix means that the bug showed.
    before, after = ([*digest.known_bugs(side), *side.patches] for side in (base, head))
    new = [bug for bug in after if bug not in before]
    is_newly_excused = (base.verdict, head.verdict) == ("pass", "known-bug") and not after
    # A bug that stopped the base may have hidden another, which shows once it is fixed.
    was_stopped = not digest.was_judged(base)
    if (new and not was_stopped) or is_newly_excused:
        return f"it now shows a known bug that the base does not: {', '.join(new) or 'unnamed'}"
    is_stopped = head.verdict == "known-bug" and not digest.was_judged(head)
    if is_stopped and not was_stopped and set(base.patches) <= set(head.patches):
        return "a known bug now stops it before any check"
    return ""


def _worse_result(base: Verdict, head: Verdict) -> str:
    """Describe the first trial or claim that is neither right nor as it was on the base."""
    crashed = [name for name, result in base.results.items() if result.startswith("crashes")]
    # Fixing a crash removes its own result, and adds the results that it had prevented.
    fixed = [name for name in crashed if head.results.get(name, "right") == "right"]
    names = base.results if fixed or not base.results else base.results | head.results
    worse = [
        name
        for name in names
        if name not in fixed and head.results.get(name) not in ("right", base.results.get(name))
    ]
    if not worse:
        return ""
    before, after = (side.results.get(worse[0], "absent") for side in (base, head))
    rest = f", and {len(worse) - 1} more results got worse" if worse[1:] else ""
    return f'{worse[0]}: "{before}" on the base, "{after}" on the head{rest}'
