"""`ampcheck pr` from end to end, on a stand-in Paddle that ranks import in no time."""

import json
import runpy
import sys
import types
import uuid
import zipfile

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

    repository.git("checkout", ".")
    (repository.root / "CMakeLists.txt").write_text("# compiled")
    repository.commit()
    with zipfile.ZipFile(tmp_path / "head.whl", "w") as wheel:
        for file in repository.installed.rglob("*.py"):
            text = file.read_text().replace("* 2", "* 3")
            wheel.writestr(str(file.relative_to(repository.installed.parent)), text)
    done = gate("--wheel=head.whl")
    assert "All 2 tests are selected, since the change has compiled code" in done.stdout
    assert (done.returncode, "Worse than on the base: grow." in done.stdout) == (1, True)


def test_what_cannot_be_tested_blames_no_commit_in_a_bisection(repository, gate, tmp_path):
    repository.edit("* 2", "* (")
    assert [gate(*more).returncode for more in ([], ["--bisect"])] == [1, 125]
    repository.edit("* 2", "* 4", repository.installed / "amp/scaler.py")
    assert [gate(*more).returncode for more in ([], ["--bisect"])] == [2, 125]
    assert not (tmp_path / "amp-results" / "comment.md").exists()
    assert read_results(tmp_path / "amp-results").status == "incomplete"
