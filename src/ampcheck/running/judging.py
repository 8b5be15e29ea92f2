"""The one path from a run's references, through the checks and known bugs, to its verdict."""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace

from ampcheck import known_bugs
from ampcheck.cases.description import RunDescription, ScriptRun
from ampcheck.checks import systematic
from ampcheck.checks.evidence import Evidence
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import RankFailure, paddle_build
from ampcheck.running.references import References, add_requested_samples

Review = Callable[[Evidence, Verdict], bool]
"""Adds the checks' results to the verdict, and returns whether they need no more references."""

_HARMLESS_SEVERITIES = ("slower", "limitation")
_COMPARED_WITH_FP32 = ("gradients", "loss", "buffers")


def judge(
    references: References,
    review: Review,
    blank: Verdict,
    patches: Collection[str],
    fixed: Collection[str],
) -> Verdict:
    """Return a copy of `blank` with the run's findings and outcome.

    `patches` are applied to Paddle, and `fixed` names the known bugs that this Paddle lacks.
    """
    try:
        verdict = _reviewed(references, review, blank, absent_bugs=(*patches, *fixed))
    except RankFailure as failure:
        verdict = replace(copy.deepcopy(blank), findings=[crash_finding(failure)])
    return conclude_with_known_bugs(verdict, references.run, patches, fixed)


def crash_finding(failure: RankFailure) -> Finding:
    message = f"{failure.summary}\n{failure.details}"
    ranks = tuple(failure.ranks)
    return Finding("run", failure.kind, message, ranks=ranks, facts=dict(failure.facts))


def conclude_with_known_bugs(
    verdict: Verdict, run: RunDescription, patches: Collection[str], fixed: Collection[str]
) -> Verdict:
    """A known bug excuses a case's findings. It still fails a script whose training it harms."""
    notes = list(verdict.notes)
    known_bugs.explain(verdict, run, paddle_build().version, patches, fixed)
    if not isinstance(run, ScriptRun):
        return conclude(verdict)
    names = dict.fromkeys(finding.known_bug for finding in verdict.findings)
    bugs = [known_bugs.BUGS_BY_ID[name] for name in names if name]
    # This drops the notes on bugs that no longer show, since only a case is sure to show a bug.
    verdict.notes = [
        *(f"Known bug {bug.id}: {bug.title}. Workaround: {bug.workaround}" for bug in bugs),
        *notes,
    ]
    return conclude(verdict, is_excused=_is_harmless)


def _reviewed(
    references: References, review: Review, blank: Verdict, absent_bugs: Collection[str]
) -> Verdict:
    """Most runs are clear from the first evidence, and are then reviewed only once."""
    evidence, verdict = references.first_evidence(), copy.deepcopy(blank)
    is_clear = review(evidence, verdict)
    if known_bugs.has_spoiled(verdict, references.run, paddle_build().version, absent_bugs):
        return verdict
    corrected = references.corrected(evidence, verdict)
    if not corrected and (is_clear or _has_failed_anyway(evidence, verdict, absent_bugs)):
        return verdict
    verdict = copy.deepcopy(blank)
    review(add_requested_samples(corrected or evidence, references), verdict)
    return verdict


def _has_failed_anyway(evidence: Evidence, verdict: Verdict, absent_bugs: Collection[str]) -> bool:
    """Return whether a script has a fault that more noise cannot excuse.

    Each further sample would cost a whole run, and could only remove that fault's consequences.
    """
    if not isinstance(evidence.run, ScriptRun) or not verdict.findings:
        return False
    first = verdict.findings[0]
    unsure = [finding for finding in verdict.findings if finding.check in _COMPARED_WITH_FP32]
    if any("follows" not in finding.facts for finding in unsure):
        return not first.inconclusive and systematic.is_far_off(evidence)
    alone = replace(verdict, findings=[first], notes=[])
    return conclude_with_known_bugs(alone, evidence.run, (), absent_bugs).verdict == "fail"


def _is_harmless(finding: Finding) -> bool:
    """No bug excuses a crash or missing evidence, since the training then goes unchecked."""
    if finding.known_bug is None or finding.inconclusive or finding.check == "run":
        return False
    return known_bugs.BUGS_BY_ID[finding.known_bug].severity in _HARMLESS_SEVERITIES
