"""pytest in processes of its own: xdist's workers, and two runs at once."""

import re

from ampcheck.report.results import read_results

NOTE_JOBS = """
from ampcheck.launch import Launcher

run = Launcher.run

def note_and_run(launcher, job):
    if job.payload.spec.is_baseline and not job.payload.spec.replay:
        with open("baselines", "a") as file:
            print(job.log_dir, file=file)
    return run(launcher, job)

Launcher.run = note_and_run
"""
TWO_CASES = """
import pytest
from ampcheck.cases.case import parse_case

@pytest.mark.parametrize("amp_case", map(parse_case, ["mlp-bf16-O2", "mlp-dp2-fp16"]), ids=str)
def test_case(amp_case, amp_check):
    amp_check(amp_case)
"""
CRASH_ON_DP4 = """
import os
from ampcheck.launch.fork import ForkLauncher
from ampcheck.running.runner import Runner
from ampcheck.checks.verdict import Verdict, identity

def judge(runner, case, model):
    with open("order", "a") as file:
        print(case.dp, file=file)
    if case.dp == 4:
        os._exit(1)
    return Verdict(verdict="pass", **identity(case))

Runner.judge, ForkLauncher.warm = judge, lambda launcher: None
"""


def test_a_serial_and_a_parallel_run_at_once_agree_and_do_not_collide(project, start_pytest):
    project.write("conftest.py", NOTE_JOBS)
    project.write("test_two.py", TWO_CASES)
    common = ["--amp-device=cpu", "-p", "no:hypothesispytest"]
    processes = [start_pytest(project.path, *common, *more) for more in ([], ["-n", "2"])]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], "\n".join(outputs)

    folders = sorted((project.path / "amp-results/runs").iterdir())
    first, second = (read_results(folder) for folder in folders)
    assert [case.verdict for case in first.cases] == ["pass", "pass"]
    for ours, theirs in zip(first.cases, second.cases, strict=True):
        assert vars(ours) | {"seconds": 0} == vars(theirs) | {"seconds": 0}
    assert (first.device, first.launcher) == (second.device, second.launcher) == ("cpu", "fork")
    assert all("closest to their bounds" in output for output in outputs)
    trained_for = re.findall(r"runs/([^/]+)/", (project.path / "baselines").read_text())
    assert sorted(trained_for) == [folder.name for folder in folders]
    assert not list(project.path.rglob("scratch"))


def test_big_cases_go_first_and_a_crashed_worker_leaves_no_case_green(project, start_pytest):
    project.write("conftest.py", CRASH_ON_DP4)
    project.write_suite(["dp2", "dp8", "dp4"])
    process = start_pytest(project.path, "-n", "1", "--max-worker-restart=0", "--amp-device=cpu")
    output = process.communicate()[0]
    assert process.returncode == 1, output
    assert (project.path / "order").read_text().split() == ["8", "4"]
    unreached, crashed, passed = project.results().cases
    assert [case.verdict for case in (unreached, crashed, passed)] == ["error", "error", "pass"]
    assert "crashed" in crashed.findings[0].message
