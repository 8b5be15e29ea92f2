"""Every entry has its section, its reproducer and its fix, and they do what they say."""

from pathlib import Path

import bug_docs
import pytest

from ampcheck import known_bugs
from ampcheck.cases import matrix
from ampcheck.cases.support import checked_case
from ampcheck.errors import UsageError
from ampcheck.known_bugs import KNOWN_BUGS
from ampcheck.launch import Job, RankFailure, paddle_build
from ampcheck.paddle_versions import RELEASES
from ampcheck.patches import patching
from ampcheck.running.runner import Runner
from ampcheck.running.runs import Runs
from ampcheck.settings import Settings

IDS = list(known_bugs.BUGS_BY_ID)
FIXES = {name: patch for name, patch in patching.catalogue().items() if not patch.is_fault}

needs_that_paddle = pytest.mark.usefixtures("paddle_of_the_patches")


def test_the_page_is_current():
    assert bug_docs.PAGE.read_text() == bug_docs.page(), "run tools/bug_docs.py"


def test_each_entry_has_a_severity_and_a_reproducer():
    assert {bug.severity for bug in KNOWN_BUGS} == set(known_bugs.SEVERITIES)
    assert all(bug.reproducer_ranks for bug in known_bugs.BUGS_BY_ID.values())


def test_each_fix_belongs_to_an_entry_and_each_entry_hits_its_case():
    assert set(FIXES) <= set(IDS)
    for bug in KNOWN_BUGS:
        assert not bug.case or any(sign.hits(checked_case(bug.case)) for sign in bug.signs), bug.id


@needs_that_paddle
def test_all_the_fixes_fit_together():
    for module, source in patching.edited_sources(FIXES.values()).items():
        assert compile(source, module, "exec").co_consts


def test_a_bug_that_the_pr_tier_meets_keeps_one_case_there():
    tier = matrix.tier("pr")
    met = [bug for case in tier for bug in known_bugs.due_in(case, RELEASES[-1]) if not bug.needs]
    assert [bug.id for bug in met if not bug.case or checked_case(bug.case) not in tier] == []


def test_a_misspelt_fixed_bug_is_refused():
    known_bugs.check_ids(IDS)
    with pytest.raises(UsageError, match="Did you mean overflow-stays-on-stage"):
        known_bugs.check_ids(["overflow-stays-on-stages"])


@pytest.mark.parametrize("bug", IDS)
def test_a_reproducer_fails_in_the_versions_of_its_bug_until_it_is_fixed(launcher, bug, request):
    if (version := paddle_build().version) not in RELEASES:
        pytest.skip(f"the registry does not know Paddle {version}")
    entry = known_bugs.BUGS_BY_ID[bug]
    script, ranks = entry.reproducer, entry.reproducer_ranks

    def run(*fixes, stall_seconds=None):
        target = f"{Path(__file__).with_name('script_with_fixes.py')}:run"
        payload = {"script": str(script), "fixes": fixes}
        launcher.run(Job(target, payload, ranks, None, stall_seconds=stall_seconds))

    if not entry.shows_in(version):
        try:
            run()
        except RankFailure as failure:
            is_older = not any(map(entry.is_in, RELEASES[: RELEASES.index(version) + 1]))
            exception = failure.facts.get("exception")
            is_new = exception == "ModuleNotFoundError" or "unexpected keyword" in str(failure)
            shows = exception == "AssertionError" or (entry.severity == "crash" and not is_new)
            if shows or not is_older:
                raise
            pytest.skip(f"Paddle {version} does not have this feature yet: {failure.summary}")
        return
    with pytest.raises(RankFailure) as failure:
        run(stall_seconds=2 if "hangs" in bug else None)
    assert (failure.value.kind == "hung") == ("hangs" in bug)
    assert script.name in failure.value.details
    if bug in FIXES:
        try:
            patching.check_names([bug])
        except patching.NotApplicable:
            request.getfixturevalue("paddle_of_the_patches")  # skips on any other version
        run(bug)


def test_a_case_is_a_known_bug_and_passes_with_the_fix(paddle_of_the_patches, launcher, tmp_path):
    case = checked_case("mlp-fp16-O1-nested")
    runner = Runner(Runs(launcher, tmp_path / "scratch"), Settings(), tmp_path / "logs")
    verdict = runner.judge(case)
    assert verdict.verdict == "known-bug"
    assert {finding.known_bug for finding in verdict.findings} == {"nested-autocast-leaks-dtype"}
    runner.patches = known_bugs.fixes_for(case, paddle_of_the_patches)
    assert runner.judge(case).verdict == "pass"
