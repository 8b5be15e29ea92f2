"""`ampcheck pr` from end to end, on a stand-in Paddle that ranks import in no time."""

import json
import re
import runpy
import sys
import types
import uuid

import mutation_score
import pytest

from ampcheck.report.results import read_results

SUITE = """
import pytest
from ampcheck.launch import Job, open_launcher
from ampcheck.checks.verdict import Verdict

@pytest.mark.parametrize(("name", "arguments", "right"), [("unscale", [8, 2], 4), ("grow", [2], 4)])
def test_scaler(name, arguments, right, amp_record):
    with open_launcher("gpu", "fork") as launcher:
        (got,) = launcher.run(Job(TARGET, [name, *arguments], 1, None))
    outcome = "pass" if abs(got - right) < 0.1 else "fail"
    amp_record(Verdict(name, outcome, digests={"step 0 loss": repr(got)}))
"""
SHARING_SUITE = """
import pytest
from ampcheck.launch import Job, open_launcher
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Verdict

@pytest.fixture(scope="module")
def grown():
    with open_launcher("gpu", "fork") as launcher:
        return launcher.run(Job(TARGET, ["grow", 2], 1, None))[0]

@pytest.mark.parametrize("name", ["first", "second"])
def test_it(name, grown, amp_record):
    amp_record(conclude(Verdict(name, "pass", checks_run=["grow"] * (grown == 4))))
"""
TARGET = "from paddle.amp import scaler\ndef call(job): return getattr(scaler, job[0])(*job[1:])"


@pytest.fixture
def gate(repository, command, tmp_path, monkeypatch):
    site, suite = repository.installed.parent, tmp_path / "suite"
    monkeypatch.syspath_prepend(site)
    nvml = types.SimpleNamespace(**runpy.run_path(str(site / "pynvml.py")))
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    card = {"uuid": f"GPU-{uuid.uuid4()}", "name": "A100", "capability": [8, 0]}
    monkeypatch.setenv("STAND_IN_CARDS", json.dumps([card]))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(tmp_path / "cache"))
    suite.mkdir()
    (suite / "target.py").write_text(TARGET)
    (suite / "test_it.py").write_text(f"TARGET = {f'{suite}/target.py:call'!r}\n{SUITE}")
    return lambda *more: command("pr", repository.root, "--base=main", "--suite", suite, *more)


def test_an_endless_loop_is_found_by_the_pauses_on_the_base(repository, gate):
    repository.edit("    return scale * 2", "    while True:\n        pass")
    done = gate("-x", "--device=cpu", "-k", "grow")
    assert done.returncode == 1, done.stderr
    assert "far longer than on the base" in done.stdout


def test_one_map_serves_a_series_of_changes(repository, gate, tmp_path):
    results = tmp_path / "amp-results"
    repository.edit("value / scale", "value * scale")
    repository.edit("return 0", "return -1")
    done = gate("-x")
    assert done.returncode == 1, done.stderr
    assert "mapping" in done.stderr
    assert "1 of 2 tests reach the change" in done.stdout
    assert "python/paddle/amp/scaler.py: 6\n" in done.stdout
    assert (results / "comment.md").read_text().startswith("# This change must not merge")
    assert 'number="7" hits="1"' in (results / "coverage.xml").read_text()
    assert (results / "report.html").exists()
    assert read_results(results).paddle_commit == repository.git("rev-parse", "HEAD") + "+"

    repository.git("checkout", ".")
    repository.edit("* 2", "* 2.001")
    done = gate()
    assert (done.returncode, "mapping" in done.stderr) == (0, False)
    assert "grow: first at step 0 loss" in done.stdout
    assert gate("--same-numbers").returncode == 1

    repository.git("checkout", ".")
    repository.edit("return 1", "return 2")
    done = gate()
    assert done.returncode == 2
    assert done.stdout.endswith("This change was not tested: no test reaches it.\n")
    assert read_results(results).status == "incomplete"
    assert gate("--allow-untested").returncode == 0
    repository.edit("* 2", "+ scale")
    done = gate()
    assert done.returncode == 2
    assert "no test reaches its edits to never_called (line 14) in python/" in done.stdout

    repository.git("checkout", ".")
    repository.edit("* 2", "+ scale")
    repository.scaler.with_name("unused.py").write_text("LIMIT = 1\n")
    for file in (tmp_path / "cache").glob("pr/*/*"):
        if file.suffix != ".record":
            file.write_text("[]")
    done = gate()
    assert (done.returncode, "2 passed" in done.stdout) == (2, True)
    assert done.stdout.endswith("no test reaches its edits to python/paddle/amp/unused.py.\n")
    repository.git("clean", "-f")

    repository.git("checkout", ".")
    (repository.root / "CMakeLists.txt").write_text("# compiled")
    repository.commit()
    done = gate("--wheel", repository.wheel("* 2", "* 2"), "--allow-untested")
    assert (done.returncode, "--wheel lacks its edits to CMakeLists" in done.stderr) == (2, True)
    done = gate("--wheel", repository.wheel("* 2", "* 3"))
    assert "All 2 tests are selected, since the change has compiled code" in done.stdout
    assert (done.returncode, "Worse than on the base: grow." in done.stdout) == (1, True)


def test_one_of_the_tests_that_share_ranks_can_be_chosen_and_can_be_inconclusive(
    repository, gate, tmp_path
):
    (tmp_path / "suite" / "test_it.py").write_text(
        f"TARGET = {f'{tmp_path}/suite/target.py:call'!r}\n{SHARING_SUITE}"
    )
    assert gate("--map-only").returncode == 0
    repository.edit("* 2", "* 3")
    done = gate("-k", "second", "--allow-untested")
    assert done.returncode == 2, done.stdout
    assert done.stdout.endswith("was not tested: no conclusion came from second.\n")


def test_bad_arguments_are_refused_before_anything_is_touched(repository, gate, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "coverage.xml").write_text("mine")
    for bad in ("--base=absent", "--wheel=absent", "--base-wheel=absent", "-n0", "-k=absent"):
        assert gate("--results=mine", bad).returncode == 2
        assert [file.name for file in folder.iterdir()] == ["coverage.xml"]
    for number in range(20):
        (tmp_path / "cache" / "pr" / f"mine-{number}").mkdir()
    repository.edit("return 1", "nonlocal x")  # which parses, and does not compile
    assert gate("--results=mine", "--allow-untested").returncode == 1
    assert (folder / "coverage.xml").read_text() == "mine"
    assert len([*(tmp_path / "cache").glob("pr/mine-*")]) == 20


def test_a_bisection_skips_a_commit_that_cannot_be_tested(repository, gate, tmp_path):
    repository.edit("* 2", "* (")
    assert [gate(*more).returncode for more in ([], ["--bisect"])] == [1, 125]
    repository.edit("* 2", "* 4", repository.installed / "amp/scaler.py")
    assert [gate(*more).returncode for more in ([], ["--bisect"])] == [2, 125]
    assert not (tmp_path / "amp-results" / "comment.md").exists()
    assert read_results(tmp_path / "amp-results").status == "incomplete"


def test_the_full_tier_tests_what_the_pr_tier_misses_and_mutants_show_what_nothing_checks(
    repository, gate, tmp_path
):
    nightly = """
def pytest_generate_tests(metafunc):
    rows = [("unscale", [8, 2], 4)]
    rows += [("grow", [2], 4)] * (metafunc.config.getoption("amp_tier") == "full")
    metafunc.parametrize(("name", "arguments", "right"), rows)
"""
    test = tmp_path / "suite" / "test_it.py"
    test.write_text(re.sub("@pytest.mark.parametrize.*", nightly, test.read_text()))
    repository.edit("* 2", "* 3")
    assert gate("--tier=pr").returncode == 2
    done = gate()
    assert "0 of 1 tests reach the change. The full tier has 1 more" in done.stdout, done.stderr
    assert (done.returncode, "Worse than on the base: grow." in done.stdout) == (1, True)

    repository.edit("return scale * 3", "grow.was_called = scale\n    return scale + scale")
    done = gate("--mutants=5")
    assert (done.returncode, "mapping" in done.stderr) == (0, False)
    comment = (tmp_path / "amp-results" / "comment.md").read_text()
    assert "Mutants of the changed lines: 1 of 2 were caught." in comment
    assert "python/paddle/amp/scaler.py:11: grow.was_called = scale -> pass" in comment


@pytest.mark.usefixtures("gate")
def test_the_mutation_score_resumes_and_lists_what_is_not_red(tmp_path, capsys):
    def score(*more):
        suite = ["--suite", str(tmp_path / "suite"), "--tier=pr", f"--json={tmp_path}/score.json"]
        status = mutation_score.main(["--seed=1", "--files=amp/scaler.py", *suite, *more])
        return status, *capsys.readouterr()

    assert "2 timed out" in score("--mutants=2", "--limit=0.001")[1]
    assert "0 timed out" in score("--mutants=2")[1]
    status, output, progress = score()
    assert (status, re.findall(r"(?m)^\d", progress)) == (0, ["3", "4", "5", "6"])
    assert output.endswith(
        "Of 6 mutants: 3 red, 1 survived, 0 timed out, 2 unreached, 0 inconclusive.\n"
    )
    assert "Survived:\n  amp/scaler.py: unscale\n    line 5: value > LIMIT -> (value >=" in output
    assert (score("--seed=2")[0], score("--files=absent.py")[0]) == (2, 2)
