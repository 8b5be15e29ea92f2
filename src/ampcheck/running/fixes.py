"""Applies the fixes of the known bugs that a case meets, so that the rest of it is tested."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from ampcheck import known_bugs
from ampcheck.cases.case import Case, parse_case
from ampcheck.cases.model_refs import ModelRef
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import paddle_build
from ampcheck.patches import patching

if TYPE_CHECKING:
    from ampcheck.running.runner import Runner


def judge_for_pr(runner: "Runner", case: Case) -> Verdict:
    """Judge with fixes, except for the bugs whose bug.toml names this case."""
    own = [bug.id for bug in known_bugs.KNOWN_BUGS if bug.case and parse_case(bug.case) == case]
    return judge_with_fixes(runner, case, unfixed=own)


def judge_with_fixes(
    runner: "Runner", case: Case, unfixed: Collection[str] = (), model: ModelRef | None = None
) -> Verdict:
    """Apply the fixes of the bugs that the case is sure to show, then of any others it shows."""
    version = paddle_build().version
    left_out = {*unfixed, *runner.patches, *runner.settings.fixed_bugs}
    untried = [name for name in known_bugs.fixes_for(case, version) if name not in left_out]
    wanted = {bug.id for bug in known_bugs.due_in(case, version)}
    patches, stale, seconds = runner.patches, {}, 0.0
    verdict = None
    while True:
        before = patches
        for name in [name for name in untried if name in wanted]:
            untried.remove(name)
            try:
                patching.check_names([*patches, name])
                patches += (name,)
            except patching.NotApplicable as reason:
                stale[name] = str(reason)
        if verdict and patches == before:
            break
        patched = runner if patches == runner.patches else replace(runner, patches=patches)
        verdict = patched.judge(case, model)
        seconds += verdict.seconds
        wanted = {finding.known_bug or "" for finding in verdict.findings}
    if verdict.verdict in ("fail", "error") and patches != runner.patches:
        # If Paddle has fixed the bug, a second fix can be wrong, for example by averaging twice.
        unpatched = replace(runner, diagnose=False, log_root=runner.log_root / "unfixed")
        plain = unpatched.judge(case, model)
        verdict = plain if plain.verdict == "pass" else verdict
        seconds += plain.seconds
    verdict.seconds = seconds
    for name in sorted(wanted.intersection(stale)):
        _report_stale(verdict, name, stale[name], runner.settings.strict)
    return verdict


def with_fix(runner: "Runner", name: str) -> "Runner":
    """Return a runner that also applies this bug's fix, if Paddle has the bug and the fix fits."""
    is_present = known_bugs.BUGS_BY_ID[name].shows_in(paddle_build().version)
    if not is_present or name in (*runner.patches, *runner.settings.fixed_bugs):
        return runner
    try:
        patching.check_names([*runner.patches, name])
    except patching.NotApplicable:
        return runner
    return replace(runner, patches=(*runner.patches, name))


def _report_stale(verdict: Verdict, name: str, reason: str, is_strict: bool) -> None:
    message = f"the known bug {name} still shows, so the rest of the case was not tested. {reason}"
    if not is_strict:
        verdict.notes.append(message[0].upper() + message[1:])
        return
    verdict.findings.append(Finding("fix", "stale", message, facts={"bug": name}))
    conclude(verdict)
