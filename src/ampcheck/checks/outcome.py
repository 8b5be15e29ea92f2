"""The one function that turns findings, missing evidence and known bugs into an outcome."""

from collections.abc import Callable

from ampcheck.checks.verdict import Finding, Verdict

_CRASHES = ("run/raised", "run/died", "run/hung", "run/unfinished", "pr/broken")


def has_known_bug(finding: Finding) -> bool:
    return finding.known_bug is not None


def conclude(
    verdict: Verdict,
    *,
    is_excused: Callable[[Finding], bool] = has_known_bug,
    skip_reason: str = "",
) -> Verdict:
    """Set the outcome of `verdict` from its findings and the checks that ran, and return it.

    A fault outranks missing evidence, and missing evidence outranks a pass. `skip_reason` says why
    the test does not apply to this machine or this Paddle.
    """
    if not (verdict.findings or verdict.checks_run or skip_reason):
        message = "no check ran, so there is nothing to pass"
        verdict.findings.append(Finding("run", "no-evidence", message, inconclusive=True))
    unexcused = [finding for finding in verdict.findings if not is_excused(finding)]
    faults = [finding for finding in unexcused if not finding.inconclusive]
    if faults:
        verdict.verdict = "error" if any(fault.code in _CRASHES for fault in faults) else "fail"
    elif unexcused:
        verdict.verdict = "inconclusive"
    elif verdict.findings:
        verdict.verdict = "known-bug"
    elif skip_reason:
        verdict.verdict = "skip"
        verdict.notes.insert(0, skip_reason)
    else:
        verdict.verdict = "pass"
    return verdict
