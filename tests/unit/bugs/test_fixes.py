"""Which fixes a case of the pr tier gets, with a runner that only pretends to train."""

from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

from ampcheck import known_bugs
from ampcheck.cases.case import parse_case
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict, identity
from ampcheck.patches import patching
from ampcheck.running import fixes
from ampcheck.settings import Settings

BUG = "overflow-stays-on-stage"
ITS_CASE, ANOTHER = "mlp-pp2-fp16-O1-overflow", "mlp-pp2-fp16-O1-1f1b-overflow"
SYMPTOM = Finding("scaling", "not-skipped", "", 4)
REGRESSION = Finding("updates", "weight", "", 0)


@dataclass
class Pretender:
    unfixed: list
    """The findings without the fix."""
    fixed: list = field(default_factory=list)
    settings: Settings = field(default_factory=Settings)
    patches: tuple = ()
    diagnose: bool = True
    log_root: Path = Path("logs")
    runs: list = field(default_factory=list)

    def judge(self, case, model=None):
        self.runs.append(self.patches)
        findings = list(self.fixed if BUG in self.patches else self.unfixed)
        fields = {"findings": findings, "patches": list(self.patches), "checks_run": ["any"]}
        verdict = Verdict(verdict="pass", **fields, **identity(case))
        known_bugs.explain(verdict, case, "3.3.1", self.patches, self.settings.fixed_bugs)
        return conclude(verdict)

    def on_a_pr(self, name):
        verdict = fixes.judge_for_pr(self, parse_case(name))
        return verdict.verdict, verdict.patches


@pytest.fixture(autouse=True)
def _a_paddle_that_the_fixes_fit(monkeypatch):
    monkeypatch.setattr(fixes, "paddle_build", lambda: SimpleNamespace(version="3.3.1"))
    monkeypatch.setattr(patching, "check_names", lambda _: None)


@pytest.fixture
def stale(monkeypatch):
    def refuse(_):
        raise patching.NotApplicable("It no longer applies.")

    monkeypatch.setattr(patching, "check_names", refuse)


def test_one_case_keeps_the_bug_and_the_others_run_once_with_its_fix():
    runner = Pretender([SYMPTOM])
    assert runner.on_a_pr(ITS_CASE) == ("known-bug", [])
    assert runner.on_a_pr(ANOTHER) == ("pass", [BUG])
    assert runner.runs == [(), (BUG,)]


def test_a_case_that_may_meet_the_bug_is_patched_only_if_it_does():
    assert Pretender([]).on_a_pr("mlp-pp2-fp16-O1") == ("pass", [])
    assert Pretender([SYMPTOM]).on_a_pr("mlp-pp2-fp16-O1") == ("pass", [BUG])


def test_a_regression_that_the_bug_would_hide_fails():
    hidden = Finding("loss", "mismatch", "", 5)
    assert Pretender([SYMPTOM, hidden], [hidden]).on_a_pr(ANOTHER) == ("fail", [BUG])


def test_a_paddle_that_has_mended_the_bug_is_not_failed_by_a_second_fix():
    assert Pretender([], [REGRESSION]).on_a_pr(ANOTHER) == ("pass", [])


@pytest.mark.parametrize("name", [ITS_CASE, ANOTHER])
def test_a_bug_that_is_listed_as_fixed_gets_no_patch_and_fails_if_it_returns(name):
    settings = Settings(fixed_bugs=(BUG,))
    assert Pretender([], settings=settings).on_a_pr(name) == ("pass", [])
    assert Pretender([SYMPTOM], settings=settings).on_a_pr(name) == ("fail", [])


@pytest.mark.usefixtures("stale")
def test_a_fix_that_no_longer_fits_is_named_and_fails_a_strict_run():
    case = parse_case(ANOTHER)
    lenient = fixes.judge_for_pr(Pretender([SYMPTOM]), case)
    assert lenient.verdict == "known-bug"
    assert "no longer applies" in lenient.notes[-1]
    strict = fixes.judge_for_pr(Pretender([SYMPTOM], settings=Settings(strict=True)), case)
    assert (strict.verdict, strict.findings[-1].code) == ("fail", "fix/stale")
    assert Pretender([], settings=Settings(strict=True)).on_a_pr(ANOTHER) == ("pass", [])
