import csv
import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import SetupError, UsageError
from ampcheck.report import results
from ampcheck.report.documents import from_json, to_json


def test_a_run_comes_back_as_it_was_written(tmp_path, make_case, make_run):
    finding = Finding("gradients", "mismatch", "误差", 3, "w", (0, 1), "bug-1")
    run = make_run(make_case(findings=[finding], layer_errors={"w": 0.5}), shard="1/2", seed=7)
    results.write_results(run, tmp_path)
    assert results.read_results(tmp_path) == run
    assert results.read_results(tmp_path / "results.json") == run


def test_non_finite_and_numpy_numbers_become_strict_json(make_case):
    case = make_case(
        losses=[math.nan, np.float64("inf"), np.float32("-inf"), np.float32(0.5), 2],
        findings=[Finding("a", "b", "c", step=np.int64(4))],
    )
    data = json.loads(json.dumps(to_json(case), allow_nan=False))
    assert data["losses"] == ["nan", "inf", "-inf", 0.5, 2]
    back = from_json(Verdict, data)
    assert repr(back.losses) == "[nan, inf, -inf, 0.5, 2.0]"
    assert back.findings == case.findings


def test_the_csv_has_a_row_for_each_case_and_no_formulas(tmp_path, make_case, make_run):
    odd = make_case("mlp-fp32", "fail", model="=1+1", usage={"loss": 0.1, "update": math.nan})
    skipped = make_case("mlp-tp2-fp32", "skip", losses=[], errors={}, usage={})
    results.write_results(make_run(make_case(), odd, skipped), tmp_path)
    with (tmp_path / "metrics.csv").open(newline="") as file:
        first, second, third = csv.DictReader(file)
    assert (first["case"], first["gradient_error"]) == ("mlp-dp2-fp16-O1", "0.002")
    assert (first["worst_usage"], first["update_usage"], first["jitter"]) == ("0.2", "", "0")
    assert (second["model"], second["worst_usage"]) == ("'=1+1", "nan")
    assert (third["final_loss"], third["worst_usage"]) == ("", "")


def _document(**changes):
    fields = {"format": "ampcheck-results", "version": 1, "run_id": "r", "cases": []}
    return json.dumps({**fields, **changes})


def _with_case(**changes):
    return _document(cases=[{"case": "c", "verdict": "pass", **changes}])


BAD_FILES = {
    "empty": ("", "damaged or is not JSON"),
    "cut-short": (_document()[:30], "damaged or is not JSON"),
    "a-list": ("[]", "wrong kind of file"),
    "foreign": (_document(format="other"), 'its "format" is "other"'),
    "newer": (_document(version=2), "Upgrade ampcheck"),
    "no-version": (_document(version=None), 'its "version" is null'),
    "cases-not-a-list": (_document(cases={}), r"Expected `array`.* at `\$.cases`"),
    "case-not-an-object": (_document(cases=[1]), r"Expected `object`.*cases\[0\]"),
    "no-verdict": (_document(cases=[{"case": "c"}]), r"missing .*`verdict`.*cases\[0\]"),
    "odd-verdict": (_with_case(verdict="ok"), r"'ok'.*cases\[0\].verdict"),
    "false-status": (
        _document(status="passed", cases=[{"case": "c", "verdict": "fail"}]),
        'its "status" is "passed", and its content gives "failed"',
    ),
    "false-verdict": (
        _with_case(findings=[{"check": "loss", "kind": "mismatch", "message": ""}]),
        'c has findings and the verdict "pass"',
    ),
    "null-loss": (_with_case(losses=[1.0, None]), r"Expected `float`.*losses\[1\]"),
    "numeric-note": (_with_case(notes=[1]), r"Expected `str`.*notes\[0\]"),
}


@pytest.mark.parametrize(("text", "message"), BAD_FILES.values(), ids=list(BAD_FILES))
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        results.read_results(tmp_path)


def test_a_file_from_a_windows_editor_with_extra_keys_is_read(tmp_path):
    (tmp_path / "results.json").write_text(_with_case(added_later=1), encoding="utf-8-sig")
    assert results.read_results(tmp_path).cases[0].case == "c"


def test_concurrent_runs_get_their_own_folders_and_latest_is_one_of_them(tmp_path, make_run):
    def finish_a_run(_):
        folder = results.new_run_folder(tmp_path / "root")
        results.write_results(make_run(run_id=folder.name), folder)
        results.mark_latest(folder)
        return folder.name

    with ThreadPoolExecutor(8) as pool:
        names = set(pool.map(finish_a_run, range(16)))
    moved = (tmp_path / "root").rename(tmp_path / "moved")
    assert len(names) == 16
    assert results.read_results(moved).run_id in names
    assert sorted(path.name for path in moved.iterdir()) == ["latest", "runs"]


@pytest.mark.parametrize(
    "make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("runs/my-experiment")]
)
def test_a_users_own_latest_is_left_alone(tmp_path, command, make):
    make(tmp_path / "latest")
    before = (tmp_path / "latest").lstat()
    done = command("run", "mlp-fp32", "--results", ".")
    assert (done.returncode, "is not ampcheck's link" in done.stderr) == (2, True)
    assert (tmp_path / "latest").lstat().st_ino == before.st_ino
    assert list(tmp_path.iterdir()) == [tmp_path / "latest"]


def test_a_root_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="cannot write"):
        results.new_run_folder(tmp_path / "file")


def test_the_commit_is_the_chosen_one_then_head_then_the_runners(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_DIR", str(tmp_path / ".git"))
    monkeypatch.setenv("GITHUB_SHA", "runner")
    monkeypatch.delenv("AMPCHECK_COMMIT", raising=False)
    assert results.current_commit() == "runner"
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@t.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    head = subprocess.check_output(["git", "log", "--format=%H"], text=True).strip()
    assert results.current_commit() == head
    monkeypatch.setenv("AMPCHECK_COMMIT", "chosen")
    assert results.current_commit() == "chosen"
