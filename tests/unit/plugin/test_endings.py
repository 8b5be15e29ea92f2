"""However a run ends, it is "passed" only if it finished, judged something and exited with 0."""

import json
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, assume, example, given, settings
from hypothesis import strategies as st

from ampcheck.checks.verdict import Finding
from ampcheck.report import history
from ampcheck.report.documents import read_document
from ampcheck.report.results import read_results

CASES = ["toy-dp2-fp32", "toy-dp2-fp16-O1", "toy-dp2-bf16-O1"]


def _known(check):
    return {"verdict": "known-bug", "findings": [Finding(check, "bad", "", known_bug="some-bug")]}


FATES = {
    "pass": {},
    "known-bug": _known("loss"),
    "known-crash": _known("run"),
    "skip": {"verdict": "skip", "notes": ["no such card"]},
    "fail": {"verdict": "fail"},
    "raises": KeyError("ours"),
    "ctrl-c": pytest.exit.Exception("as Ctrl-C does"),
    "exit-0": pytest.exit.Exception("quietly", returncode=0),
}
HARMLESS = {"pass", "known-bug", "known-crash", "skip"}
SURROUNDINGS = {
    "nothing": "",
    "other-test-passes": "def test_other(): pass",
    "other-test-fails": "def test_other(): assert 0",
    "amp-test-fails": "def test_other(amp_runner): pytest.fail('no')",
    "fails-after-its-verdict": (
        "from ampcheck.checks.verdict import Verdict\n"
        "def test_other(amp_record): amp_record(Verdict('op', 'pass', kind='op')); assert 0"
    ),
    "teardown-fails": "@pytest.fixture(autouse=True)\ndef spoil():\n    yield\n    assert 0",
    "ctrl-c-between": "def test_other(): pytest.exit('as Ctrl-C does')",
    "cannot-be-imported": "import nowhere",
    "plugin-objects": (
        "class Late:\n"
        "    @pytest.hookimpl(wrapper=True, tryfirst=True)\n"
        "    def pytest_sessionfinish(self, session):\n"
        "        yield\n"
        "        session.exitstatus = 1\n"
        "def test_other(request): request.config.pluginmanager.register(Late())"
    ),
}


def _for_each_surrounding(test):
    for surrounding in SURROUNDINGS:
        test = example(fates=["pass"] * 3, surrounding=surrounding, stops=False)(test)
    return test


@settings(
    max_examples=6,
    phases=[Phase.explicit, Phase.generate],  # shrinking would run pytest for minutes
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    fates=st.lists(st.sampled_from(list(FATES)), min_size=3, max_size=3),
    surrounding=st.sampled_from(list(SURROUNDINGS)),
    stops=st.booleans(),
)
@_for_each_surrounding
@example(fates=["known-crash", "known-crash", "skip"], surrounding="nothing", stops=False)
@example(fates=["known-crash", "known-bug", "skip"], surrounding="nothing", stops=False)
@example(fates=["skip"] * 3, surrounding="other-test-passes", stops=False)
@example(fates=["pass", "exit-0", "pass"], surrounding="nothing", stops=False)
def check_one_ending(project, scripted, report, fates, surrounding, stops):
    # pytest itself crashes if a teardown fails after an exit.
    assume(surrounding != "teardown-fails" or not {"ctrl-c", "exit-0"} & set(fates))
    project.write_suite(CASES, more=SURROUNDINGS[surrounding])
    scripted.outcomes = {case: FATES[fate] for case, fate in zip(CASES, fates, strict=True)}
    before = set(Path("amp-results").glob("runs/*"))
    done = project.run("--tb=line", "--assert=plain", *["-x"] * stops)
    is_clean = set(fates) <= HARMLESS and surrounding in ("nothing", "other-test-passes")
    has_passed = is_clean and bool({"pass", "known-bug"} & set(fates))

    (folder,) = set(Path("amp-results").glob("runs/*")) - before
    status = project.results().status
    assert project.results().run_id == folder.name
    assert (status == "passed") == has_passed
    assert (done.ret == 0) == (has_passed or (is_clean and set(fates) == {"skip"}))
    assert json.loads((folder / "results.json").read_text())["status"] == status
    assert f"AMP suite {status}" in done.text or surrounding == "plugin-objects"
    summary = report("--check", "--markdown", "-", "--history", folder / "history")
    assert summary.returncode == int(not has_passed)
    assert f"AMP suite {status}" in summary.stdout
    (entry,) = folder.glob("history/*/*.json")
    assert history.point_status([read_document(entry, "history", history.HistoryEntry)]) == status


def test_every_output_gives_the_one_status(command, project, scripted):
    check_one_ending(project, scripted, lambda *w: command("report", *w))


KILL_AT_THE_SECOND_CASE = """
import contextlib, os, types
import ampcheck.running.session
from ampcheck.running.runner import Runner
from ampcheck.checks.verdict import Verdict

def judge(runner, case, model):
    if case.dtype == "{dtype}":
        os.kill({victim}, {signal})
        os._exit(1)
    return Verdict(case.name, "fail")

launcher = types.SimpleNamespace(device="cpu", kind="fork", warm=list)
Runner.judge = judge
ampcheck.running.session.open_launcher = lambda *_: contextlib.nullcontext(launcher)
"""


@pytest.mark.parametrize(
    ("how", "dtype", "workers", "status"),
    [(signal.SIGTERM, "fp16", 0, "failed"), (signal.SIGKILL, "fp32", 1, "incomplete")],
)
def test_a_killed_run_replaces_the_last_green_one(
    project, scripted, start_pytest, how, dtype, workers, status
):
    project.write_suite(CASES[:1])
    assert project.run().ret == 0
    project.write_suite(CASES[: 2 - workers])
    victim = "os.getppid()" if workers else "os.getpid()"
    plugin = KILL_AT_THE_SECOND_CASE.format(dtype=dtype, victim=victim, signal=int(how))
    project.write("conftest.py", plugin)
    process = start_pytest(project.path, "-n", str(workers), "-p", "no:hypothesispytest")
    output = process.communicate()[0]
    assert process.returncode == -how, output
    assert (project.results().status, "killed" in project.results().unfinished) == (status, True)


@pytest.mark.parametrize(
    ("folder", "workers"), [("amp-results", 0), ("build/out", 1)], ids=["default", "chosen"]
)
def test_a_run_killed_while_collecting_replaces_the_last_green_one(
    project, scripted, start_pytest, folder, workers
):
    if workers:
        project.write("pyproject.toml", f"[tool.ampcheck]\nresults = {folder!r}")
    project.write_suite(CASES[:1])
    assert project.run().ret == 0
    victim = "os.getppid()" if workers else "os.getpid()"
    project.write("test_a.py", f"import os\nos.kill({victim}, 9)\nos._exit(1)")
    process = start_pytest(project.path, "-n", str(workers), "-p", "no:hypothesispytest")
    output = process.communicate()[0]
    assert process.returncode == -signal.SIGKILL, output
    assert read_results(project.path / folder).status == "incomplete"


@pytest.mark.parametrize(
    "text",
    ["def test(): ...", "def test(): assert 0", "def test(): raise KeyboardInterrupt", ""],
)
def test_a_run_of_other_tests_leaves_the_latest_run_as_it_was(project, scripted, text):
    project.write_suite(CASES[:1])
    assert project.run().ret == 0
    before = project.results()
    project.write("test_other.py", text)
    project.pytester.runpytest_inprocess(
        "-p", "ampcheck.plugin", "test_other.py", no_reraise_ctrlc=True
    )
    assert project.results() == before
    assert [run.name for run in (project.path / "amp-results/runs").iterdir()] == [before.run_id]


def test_a_file_that_cannot_be_imported_replaces_the_last_green_run(project, scripted):
    project.write_suite(CASES[:1])
    assert project.run().ret == 0
    project.write("test_toy.py", "from my_missing_suite import *")
    assert project.run().ret == pytest.ExitCode.INTERRUPTED
    assert project.verdicts() == {"test_toy.py": "error"}


def test_a_collection_error_stores_nothing_in_a_project_without_runs(project):
    project.write("test_other.py", "def suite(): ...\nsuite()\nimport nowhere")
    assert project.run().ret == pytest.ExitCode.INTERRUPTED
    assert not (project.path / "amp-results").exists()


def test_an_interrupted_command_keeps_its_failure(command, scripted):
    assert command("run", "mlp").returncode == 0
    scripted.outcomes = {"mlp-fp32": {"verdict": "fail"}, "mlp-dp2-fp32": KeyboardInterrupt()}
    assert command("run", "mlp", "mlp-dp2", "--seed", "3").returncode == 130
    run = read_results(Path("amp-results"))
    assert (run.status, run.unfinished) == ("failed", "it was interrupted")
    assert run.cases[1].command == "ampcheck run mlp-dp2-fp32 --seed 3"


def test_a_command_whose_cases_all_crash_on_known_bugs_has_not_passed(command, scripted):
    scripted.outcomes = {"mlp-fp32": FATES["known-crash"]}
    done = command("run", "mlp")
    assert (done.returncode, "nothing was judged" in done.stdout) == (3, True)


def test_an_interrupted_case_can_be_repeated_without_data_that_it_cannot_read(project, scripted):
    project.write_suite(CASES)
    scripted.outcomes[CASES[0]] = FATES["ctrl-c"]
    project.run("--amp-data=text.txt", "--amp-seed=2")
    for case in project.results().cases:
        assert case.command.startswith(f"ampcheck run {case.case} --seed 2 --model ")


def test_bounds_for_a_model_that_the_project_lacks_are_reported(project, scripted):
    project.write_suite(CASES)
    tables = (f"tolerances.model.{name}.fp32.gradient = 0.5" for name in ("toy", "toi"))
    project.write("pyproject.toml", "\n".join(["[tool.ampcheck]", *tables]))
    said = "model.toi were not used: this run knows no such model. Did you mean toy?"
    assert said in project.run().text
    (warning,) = project.results().warnings
    assert said in warning
