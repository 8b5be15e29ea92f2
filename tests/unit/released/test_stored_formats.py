"""What users stored with a release opens whole.

Each release's folder is named after its commit. That release wrote its files, from those in
`inputs/` where it needed any, or shipped or documented them: renamings and patches are written by
hand. Only the machine's folder was cut from a `log_dir`. Never write them again.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ampcheck.cases.case import parse_case
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.cases.names import Renames
from ampcheck.cases.orders import LongRun
from ampcheck.data import prepare_tokens
from ampcheck.files import read_toml
from ampcheck.launch import paddle_build
from ampcheck.patches import patching
from ampcheck.report import history
from ampcheck.report.documents import dump_document, read_document
from ampcheck.report.results import Run, read_results
from ampcheck.report.scores import FaultScore, read_scores
from ampcheck.running.runner import Runner
from ampcheck.running.runs import Runs
from ampcheck.settings import Settings
from ampcheck.tolerances import load_tolerances

HERE = Path(__file__).parent
INPUTS = HERE / "inputs"


@pytest.fixture(params=["f470f17", "a71bd55"])
def release(request):
    return HERE / request.param


def holds(new, old):
    """Whether `new` has every value of `old`, and perhaps more keys."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old


@pytest.mark.parametrize(
    ("pattern", "kind", "shape"),
    [
        ("results.json", "results", Run),
        ("history/*/*.json", "history", history.HistoryEntry),
        ("score.json", "fault-score", FaultScore),
    ],
)
def test_a_document_loses_no_value(release, pattern, kind, shape):
    (path,) = release.glob(pattern)
    value = read_document(path, kind, shape)
    derived = {"status": value.status} if shape is Run else {}
    assert holds(json.loads(dump_document(kind, value, **derived)), json.loads(path.read_text()))


def test_a_run_keeps_its_status_and_its_place_in_the_history(release):
    run = read_results(release)
    assert (run.status, replace(run, cases=run.cases[:2]).status) == ("failed", "passed")
    today = history.make_entry(replace(run, run_id="later", started="2100-01-01"), {})
    (point,), warnings = history.read_earlier(release / "history", [today], 10)
    assert (point[0].outcomes, history.point_status(point), warnings) == ("pkf", "failed", [])
    assert history.read_earlier(release / "history", [history.make_entry(run, {})], 10) == ([], [])


def test_results_and_a_fault_score_make_a_report(release, command):
    score = release / "score.json"
    done = command("report", release, "--fault-score", score, "--markdown", "-", "--html", "page")
    assert "**1 failed, 1 passed, 1 with a known bug**" in done.stdout
    assert "Fault score: **1 of 1** caught" in done.stdout
    assert read_scores(None, None, score).fault_score.caught[0].checks


def test_renamings_resolve(release):
    stored = read_toml(release / "renames.toml")["renames"]
    renames = Renames(release / "renames.toml")
    assert len(stored) == 2
    assert {old: renames.resolve(old) for old in stored} == stored


def test_proposed_tolerances_bind(release):
    stored = read_toml(release / "tolerances.toml")["model"]["mlp"]["fp16"]["O1"]
    bounds = load_tolerances(release / "tolerances.toml").bounds("fp16", "O1", "mlp")
    assert stored["gradient"] == 0.013
    assert holds(bounds, stored)


def test_a_patch_file_keeps_every_edit(release):
    stored = read_toml(release / "patches.toml")
    del stored["version"]
    patches = patching.own_patches(str(release / "patches.toml")).values()
    for patch, table in zip(patches, stored.values(), strict=True):
        assert (patch.title, list(patch.cases)) == (table["title"], table["cases"])
        for edit, fields in zip(patch.edits, table.get("edits", [table]), strict=True):
            for key in ("module", "function", "old", "new"):
                assert getattr(edit, key) == fields[key]


def test_a_token_cache_is_used_as_it_is(release, tmp_path, monkeypatch):
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(tmp_path))
    text, notices = INPUTS / "text.txt", []
    folder = Path(prepare_tokens(text, notify=print).path).parent
    shutil.rmtree(folder)
    shutil.copytree(release / "tokens", folder)
    tokens = prepare_tokens(text, notify=notices.append)
    assert np.fromfile(tokens.path, tokens.dtype).tolist() == list(text.read_bytes())
    assert not notices


def test_compare_prints_every_value_that_it_did(release, command):
    shutil.copytree(INPUTS, ".", dirs_exist_ok=True)
    done = command("compare", "baseline.csv", "candidate.csv", "--json")
    assert holds(json.loads(done.stdout), json.loads((release / "comparison.json").read_text()))


@pytest.mark.parametrize(
    ("name", "steps", "resumed"),
    [
        ("mlp-fp16-O2", 20, ["mlp-fp16-O2: resuming after 2 of"]),
        ("gated-dp2-fp16-O2", 22, ["gated-fp32: resuming after 20", "O2: resuming after 20"]),
    ],
    ids=["built-in", "with-a-buffer"],
)
def test_a_checkpoint_goes_on_to_a_pass(release, launcher, tmp_path, name, steps, resumed):
    if paddle_build().version != "3.3.1":
        pytest.skip("a checkpoint belongs to one version of Paddle")
    models = {**MODELS, "gated": ModelRef("gated", f"{INPUTS / 'model.py'}:model", frozenset())}
    case, notices = parse_case(name, models), []
    shutil.unpack_archive(release / f"checkpoint-{case.model}.tar.xz", tmp_path / "saved")
    runs = Runs(launcher, tmp_path / "scratch", notify=notices.append)
    orders = LongRun(str(tmp_path / "saved"), every=100)
    runner = Runner(runs, Settings(steps=steps), tmp_path, checkpoint=orders)

    verdict = runner.judge(case, models[case.model])

    said = "\n".join(notices)
    if "foreign, with import paddle=" in said:
        pytest.skip("a checkpoint belongs to one build of Paddle")
    assert (verdict.verdict, verdict.findings) == ("pass", [])
    assert ("buffer" in verdict.errors) == (case.model == "gated")
    for notice in resumed:
        assert notice in said
