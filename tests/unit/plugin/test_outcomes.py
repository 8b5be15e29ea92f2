"""What pytest and the stored results make of each verdict, and of a case that gives none."""

from xml.etree import ElementTree

import pytest

from ampcheck.checks.verdict import Finding
from ampcheck.errors import SetupError, UsageError

CASES = ["toy-dp2-fp32", "toy-dp2-fp16-O1", "toy-dp2-bf16-O1"]
FIRST, SECOND, THIRD = CASES
MISMATCH = Finding("loss", "mismatch", "2 is not 1", step=3)


@pytest.fixture(autouse=True)
def _suite(project):
    project.write_suite(CASES)


def test_a_known_bug_is_an_expected_failure_and_a_skip_gives_its_reason(project, scripted):
    explained = Finding("scaling", "not-skipped", "", known_bug="some-bug")
    scripted.outcomes = {
        FIRST: {"usage": {"gradient": 0.5}},
        SECOND: {"verdict": "known-bug", "findings": [explained]},
        THIRD: {"verdict": "skip", "notes": ["no bf16 on this card"]},
    }
    done = project.run("-rx", "--amp-device=cpu")
    done.assert_outcomes(passed=1, xfailed=1, skipped=1)
    assert done.ret == 0
    done.stdout.fnmatch_lines(
        [
            "*= ampcheck =*",
            "device cpu, Paddle *, tier pr, seed 0",
            "1 passed, 1 with a known bug, 1 skipped in * s",
            f"skipped 1, no bf16 on this card: {THIRD}",
            "known bugs in Paddle: some-bug; see `ampcheck report`",
            f"*{FIRST} *50% of the gradient bound",
            "AMP suite passed",
            "results: *",
        ]
    )
    assert "known bug some-bug: scaling/not-skipped" in done.text
    assert project.verdicts() == {FIRST: "pass", SECOND: "known-bug", THIRD: "skip"}


@pytest.mark.parametrize("verdict", ["fail", "error"])
def test_a_failure_shows_its_findings_and_no_traceback(project, scripted, verdict):
    curves = {"losses": [3.0, float("nan")], "baseline_losses": [3.0, 1.0]}
    more = {"log_dir": "some/logs", "command": "some command", "notes": ["The layout is at fault"]}
    scripted.outcomes[SECOND] = {"verdict": verdict, "findings": [MISMATCH], **curves, **more}
    done = project.run()
    done.assert_outcomes(passed=2, failed=1)
    for said in (str(MISMATCH), "layout is at fault", "nan/inf |", "some/logs", "some command"):
        assert said in done.text
    assert "session.py" not in done.text
    assert project.verdicts()[SECOND] == verdict


def test_an_inconclusive_case_is_never_green_and_is_stored_as_it_is(project, scripted):
    missing = Finding("gradients", "no-proof", "the noise hides them", inconclusive=True)
    scripted.outcomes[SECOND] = {"verdict": "inconclusive", "findings": [missing]}
    done = project.run("--junitxml=junit.xml")
    done.assert_outcomes(passed=2, failed=1)
    assert done.ret == pytest.ExitCode.TESTS_FAILED
    done.stdout.fnmatch_lines(
        [
            "*the noise hides them",
            "1 inconclusive, 2 passed in * s",
            f"AMP suite incomplete: {SECOND} is inconclusive",
            f"INCONCLUSIVE *{SECOND}*",
        ]
    )
    (failure,) = ElementTree.parse(project.path / "junit.xml").iter("failure")
    assert f"{SECOND}: inconclusive" in failure.get("message")
    assert project.verdicts() == {FIRST: "pass", SECOND: "inconclusive", THIRD: "pass"}
    assert (project.results().status, project.results().unfinished) == ("incomplete", "")


def test_an_inconclusive_case_keeps_a_shard_red_although_it_is_marked_xfail(project, scripted):
    project.write_suite(CASES, more="pytestmark = pytest.mark.xfail")
    scripted.outcomes = {name: {"verdict": "inconclusive"} for name in CASES}
    assert project.run("--amp-shard=1/2").ret == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize("error", [UsageError("no such thing"), KeyError("no such thing")])
def test_a_case_that_raises_is_stored_as_an_error_and_the_rest_run(project, scripted, error):
    scripted.outcomes[FIRST] = error
    project.run().assert_outcomes(passed=2, failed=1)
    (lost,) = [case for case in project.results().cases if case.verdict == "error"]
    assert (lost.case, lost.findings[0].code) == (FIRST, "run/unfinished")
    assert "no such thing" in lost.findings[0].message


def test_a_machine_that_cannot_run_cases_says_so_once(project, monkeypatch):
    def refuse(*_):
        raise SetupError("no GPU is visible")

    monkeypatch.setattr("ampcheck.running.session.open_launcher", refuse)
    done = project.run("-rN")
    done.assert_outcomes(errors=1)
    assert done.ret == pytest.ExitCode.TESTS_FAILED
    assert done.text.count("no GPU is visible") == 1
    assert project.verdicts() == {FIRST: "error", SECOND: "skip", THIRD: "skip"}


def test_after_an_interrupt_the_results_hold_every_case(project, scripted):
    scripted.outcomes[SECOND] = pytest.exit.Exception("as Ctrl-C does")
    assert project.run().ret == pytest.ExitCode.INTERRUPTED
    assert project.verdicts() == {FIRST: "pass", SECOND: "error", THIRD: "skip"}


def test_a_selected_case_that_never_starts_turns_the_run_red(project, scripted):
    project.write(
        "conftest.py",
        "def pytest_runtest_protocol(item):\n    return True if 'bf16' in item.name else None",
    )
    done = project.run()
    done.assert_outcomes(passed=2)
    assert done.ret == pytest.ExitCode.TESTS_FAILED
    assert project.verdicts()[THIRD] == "error"


def test_a_test_that_the_user_skips_is_stored_as_skipped(project, scripted):
    project.write_suite(CASES, more="pytestmark = pytest.mark.skip('not today')")
    assert project.run().ret == 0
    assert {(case.verdict, *case.notes) for case in project.results().cases} == {
        ("skip", "not today")
    }


def test_a_mark_that_selects_no_case_is_an_error_and_not_a_skip(project):
    project.write(
        "test_typo.py",
        "import pytest\n@pytest.mark.amp(topic='plane')\ndef test_it(amp_case, amp_check): ...",
    )
    done = project.run()
    assert done.ret == pytest.ExitCode.INTERRUPTED
    assert "test_it: it has no cases" in done.text


def test_results_that_cannot_be_stored_turn_the_run_red(project, scripted):
    project.write("amp-results", "a file in the way")
    done = project.run()
    assert done.ret == pytest.ExitCode.TESTS_FAILED
    done.assert_outcomes(errors=1)
    assert "no results were stored: cannot write" in done.text
    assert ("Traceback" in done.text, ".py:" in done.text.replace(".py::", "")) == (False, False)
    assert not scripted.opened


def test_showing_the_plan_stores_nothing(project):
    assert project.run("--setup-plan").ret == 0
    assert not (project.path / "amp-results").exists()


def test_the_run_command_exits_3_for_an_inconclusive_case(command, scripted):
    scripted.outcomes["mlp-fp32"] = {"verdict": "inconclusive"}
    done = command("run", "mlp-fp32", "mlp-fp16-O1")
    assert done.returncode == 3
    assert "AMP suite incomplete: mlp-fp32 is inconclusive" in done.stdout
    scripted.outcomes["mlp-fp16-O1"] = {"verdict": "fail"}
    assert command("run", "mlp-fp32", "mlp-fp16-O1").returncode == 1
