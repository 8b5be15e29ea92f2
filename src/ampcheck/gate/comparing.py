"""Head against base: what got worse, and whether any number changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.report import digest

ALREADY_RED = "already red on the base"
_WORST_LAST = ("pass", "known-bug", "skip", "fail", "error")


@dataclass
class Numbers:
    """Whether two runs gave the same losses, gradients and weights."""

    same: list[str] = field(default_factory=list)
    changed: dict[str, str] = field(default_factory=dict)
    """The first value that differs, by case."""

    def add(self, base: Verdict, head: Verdict) -> None:
        names = [*base.digests, *head.digests]
        differing = (name for name in names if base.digests.get(name) != head.digests.get(name))
        if first := next(differing, None):
            is_in_both = first in base.digests and first in head.digests
            self.changed[head.case] = first if is_in_both else f"{first} (in only one run)"
        elif names:
            self.same.append(head.case)

    def lines(self, shown: int = 5) -> list[str]:
        total = len(self.same) + len(self.changed)
        if not total:
            return ["Numbers: none were compared."]
        if not self.changed:
            return [f"Numbers: the same to the bit in {total} of {total} cases."]
        firsts = [f"  {case}: first at {where}" for case, where in self.changed.items()]
        return [f"Numbers: changed in {len(self.changed)} of {total} cases.", *firsts[:shown]]


def pairs(base: Sequence[Verdict], head: Sequence[Verdict]) -> list[tuple[Verdict, Verdict]]:
    """One test's verdicts, by name. A test that breaks down may give other names, or fewer."""
    before, after = ({one.case: one for one in side} for side in (base, head))
    found = [(before.get(name) or _worst(base), verdict) for name, verdict in after.items()]
    if not digest.failures(head):
        lost = [one for name, one in before.items() if name not in after]
        found += [(one, Verdict(one.case, "skip", notes=["it gave no verdict"])) for one in lost]
    return found


def judged(base: Verdict, head: Verdict, changed_at: str | None = None) -> Verdict:
    """The head's verdict as the change answers for it: red only if the change made it worse."""
    if digest.failures([base]):
        if digest.failures([head]):
            return replace(head, verdict="skip", notes=[ALREADY_RED, *head.notes])
        return head
    if digest.failures([head]):
        return replace(head, notes=[f"On the base: {base.verdict}.", *head.notes])
    findings = [Finding("pr", "regressed", what)] if (what := _regression(base, head)) else []
    if changed_at:
        findings.append(Finding("pr", "numbers-changed", f"the first to differ is {changed_at}"))
    return replace(head, verdict="fail", findings=findings + head.findings) if findings else head


def _regression(base: Verdict, head: Verdict) -> str:
    if base.verdict == "skip":
        return ""
    if head.verdict == "skip":
        return f"it ran on the base, and is now skipped: {' '.join(head.notes[:1])}"
    bugs = digest.known_bugs(head)
    if bugs and set(bugs) <= set(base.patches):
        return ""  # the base has that bug too: the change only moved the code that its fix edits
    new = [bug for bug in bugs if bug not in digest.known_bugs(base)]
    # A bug that stopped the base may have hidden another, which its fix brings to light.
    was_stopped = not digest.was_judged(base)
    if (new and not was_stopped) or (base.verdict, head.verdict) == ("pass", "known-bug"):
        return f"it now shows a known bug that the base does not: {', '.join(new) or 'an xfail'}"
    if not was_stopped and not digest.was_judged(head):
        return "a known bug now stops it before any check"
    was_right = [name for name, result in base.by_precision.items() if result == "right"]
    if broken := [name for name in was_right if head.by_precision.get(name) != "right"]:
        return f"it was right in {', '.join(broken)} on the base"
    return ""


def _worst(verdicts: Sequence[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: _WORST_LAST.index(verdict.verdict))
