"""ci/coverage.sh and ci/report.sh on a toy project with a toy Paddle, which is quick."""

import json
import shutil
import xml.etree.ElementTree as ET
from importlib.util import find_spec
from pathlib import Path

import coverage
import paddle_coverage
import pytest

from ampcheck.checks.verdict import Verdict
from ampcheck.files import read_toml
from ampcheck.report.cobertura import Statement, read_cobertura
from ampcheck.report.results import Run, write_results
from ampcheck.report.scores import FileCoverage, PaddleCoverage

PADDLE = '''
def cast(half):
    if half:
        return "fp16"
    return "fp32"

class Scaler:
    def unscale(self):
        """Never called."""
        return 1
'''
RANK = """
import os, paddle.amp.toy

def fork(half):
    if os.fork():
        os.wait()
    else:
        paddle.amp.toy.cast(half)
        os._exit(0)
"""
TESTS = """
import os, subprocess, sys, pytest

@pytest.mark.parametrize("half", [True, False])
def test_rank(half, tmp_path):
    server = f"import ampcheck.toy_rank as r, os; r.fork({half}); os._exit(0)"
    subprocess.run([sys.executable, "-c", server], cwd=tmp_path, check=True)
    assert half

def test_makes_a_coverage_object():
    import coverage, ampcheck.in_worker
    coverage.Coverage()  # coverage.py then no longer saves this process's data at exit

def test_tracer_is_removed():
    sys.settrace(None)

def test_worker_is_killed():
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def toy(checkout, root, tmp_path, write, monkeypatch):
    write(checkout / "ci/setup.sh", "#!/bin/sh\n")
    # The tools' own imports come from the real package, which lies outside the toy's report.
    write(checkout / "src/ampcheck/__init__.py", f"__path__.append({str(root / 'src/ampcheck')!r})")
    write(checkout / "src/ampcheck/toy_rank.py", RANK)
    write(checkout / "src/ampcheck/unused.py", "value = 1\n")
    write(checkout / "src/ampcheck/in_worker.py", "value = 1\n")
    write(checkout / "tests/test_toy.py", TESTS)
    for name, text in {"__init__.py": "", "amp/toy.py": PADDLE, "amp/idle.py": "a = 1"}.items():
        write(tmp_path / "site/paddle" / name, text)
    monkeypatch.setenv("PYTHONPATH", f"{checkout}/src:{tmp_path}/site")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return checkout


def test_one_run_reports_on_the_project_and_paddle_from_inside_ranks(toy, run):
    run(toy / "ci/coverage.sh", "-p", "xdist", "-n", "1", "-k", "True or coverage_object")
    lines = read_cobertura(toy / "coverage.xml")
    assert lines["src/ampcheck/toy_rank.py"][8].is_covered  # runs in the forked rank alone
    assert lines["src/ampcheck/unused.py"] == {1: Statement(False)}
    assert lines["src/ampcheck/in_worker.py"] == {1: Statement(True)}
    assert (toy / "htmlcov/index.html").is_file()
    assert len(ET.parse(toy / "junit.xml").findall(".//testcase")) == 2

    report = json.loads((toy / "paddle-coverage.json").read_text())
    idle, used = report["files"]
    assert (idle["path"], idle["covered"]) == ("paddle/amp/idle.py", 0)
    assert (used["statements"], used["covered"]) == (7, 5)
    assert used["unreached_functions"] == ["Scaler.unscale"]
    assert used["unreached_lines"] == [5, 10]
    assert report["percent"] == 62.5
    assert "`Scaler.unscale`" in (toy / "paddle-coverage.md").read_text()


def test_failed_test_fails_the_script_and_still_leaves_reports(toy, run):
    run(toy / "ci/coverage.sh", "-k", "False", status=1)
    assert read_cobertura(toy / "coverage.xml")
    assert ET.parse(toy / "junit.xml").find(".//failure") is not None


def test_a_worker_without_whole_data_is_an_error_and_leaves_no_report(toy, run):
    words = ("-p", "xdist", "-n", "2", "-k", "tracer_is_removed or worker_is_killed")
    message = run(toy / "ci/coverage.sh", *words, status=2).stderr
    assert "stopped measuring in tests/test_toy.py::test_tracer_is_removed" in message
    assert "ended before it saved its data" in message
    assert not (toy / "coverage.xml").exists()


def test_shards_from_other_machines_merge_and_a_lost_one_fails(toy, run, write, tmp_path):
    for number, line in [(1, 4), (2, 5)]:
        shard = toy / f"shards/{number}"
        write(shard / "junit.xml", f'<testsuites><testsuite name="{number}"/></testsuites>')
        data = coverage.CoverageData(shard / ".coverage")
        data.add_arcs(
            {
                f"/machine{number}/src/ampcheck/src/ampcheck/unused.py": [(-1, 1), (1, -1)],
                f"/opt/paddle/{number}/site-packages/paddle/amp/toy.py": [(3, line)],
            }
        )
        data.close()
        cases = [Verdict(case=f"mlp-dp{2 * number}-fp32", verdict="pass")]
        results = Run(run_id=str(number), shard=f"{number}/2", cases=cases)
        write_results(results, shard / "amp-results/runs/one")

    run(toy / "ci/report.sh", "shards", cwd=toy, GITHUB_STEP_SUMMARY=tmp_path / "summary")
    assert read_cobertura(toy / "coverage.xml")["src/ampcheck/unused.py"] == {1: Statement(True)}
    assert json.loads((toy / "paddle-coverage.json").read_text())["files"][1]["covered"] == 3
    assert [suite.get("name") for suite in ET.parse(toy / "junit.xml").getroot()] == ["1", "2"]
    assert "2 passed" in (tmp_path / "summary").read_text()
    assert len(list(toy.glob("amp-history/runs/*/*.json"))) == 2

    (toy / "shards/2/.coverage").unlink()
    assert "has no coverage data" in run(toy / "ci/report.sh", "shards", cwd=toy, status=2).stderr
    assert not (toy / "coverage.xml").exists()

    shutil.rmtree(toy / "shards/2")
    assert "shard 2/2 is missing" in run(toy / "ci/report.sh", "shards", cwd=toy, status=1).stderr
    assert not (toy / "coverage.xml").exists()


def test_the_list_of_paddles_files_is_whole_and_each_has_an_area(root):
    patterns = read_toml(root / "pyproject.toml")["tool"]["coverage"]["run"]["include"]
    names = [pattern.removeprefix("*/") for pattern in patterns if pattern.startswith("*/paddle/")]
    paddle = Path(find_spec("paddle").origin).parent
    # Releases have one or the other of the checkpoint folders.
    assert all(any(paddle.parent.glob(name)) for name in names if "checkpoint" not in name)
    files = [FileCoverage(name, 50, statements=2, covered=1) for name in names]
    page = paddle_coverage.to_markdown(PaddleCoverage(50, files))
    assert "Other" not in page
    assert "| Clipping and optimizers | 4 | 50.0% |" in page
    assert "| Dygraph AMP and auto-parallel together | 4 | 50.0% |" in page
