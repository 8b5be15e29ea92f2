"""Marks the findings of a script that follow from its first one."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ampcheck.checks.verdict import Finding


def marked(findings: Sequence[Finding], mistakes: Collection[Finding]) -> list[Finding]:
    """Set the fact "follows" to the first finding's code, in each finding that it can explain.

    A fault affects the tensors of its step and of later ones, and the evidence for other checks. It
    does not explain a crash, or one of the loop's `mistakes`, each of which needs its own fix.
    """
    if not findings or findings[0].inconclusive:
        return list(findings)
    cause, *others = findings

    def follows(finding: Finding) -> bool:
        if finding.inconclusive:
            return finding.kind != "internal-error"
        is_earlier = finding.step is not None and finding.step < (cause.step or 0)
        return not (is_earlier or finding in mistakes or "run" in (finding.check, cause.check))

    mark = {"follows": cause.code}
    return [cause, *(replace(f, facts={**f.facts, **mark}) if follows(f) else f for f in others)]
