"""The files in written_by_0.1.0 are as that release wrote them. Never write them again."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from ampcheck.report import history
from ampcheck.report.documents import dump_document, read_document
from ampcheck.report.results import Run, read_results

FOLDER = Path(__file__).with_name("written_by_0.1.0")


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old


@pytest.mark.parametrize(
    ("pattern", "kind", "shape"),
    [("results.json", "results", Run), ("history/*/*.json", "history", history.Entry)],
)
def test_no_value_is_lost(pattern, kind, shape):
    (path,) = FOLDER.glob(pattern)
    again = dump_document(kind, read_document(path, kind, shape))
    assert holds(json.loads(again), json.loads(path.read_text()))


def test_an_old_run_keeps_its_status_and_its_place_in_the_history():
    run = read_results(FOLDER)
    assert (run.status, replace(run, cases=run.cases[:2]).status) == ("failed", "passed")
    today = history.make_entry(replace(run, run_id="later", started="2100-01-01"), {})
    (point,), warnings = history.read_earlier(FOLDER / "history", [today], 10)
    assert (point[0].outcomes, history.point_status(point), warnings) == ("pkf", "failed", [])
    assert history.read_earlier(FOLDER / "history", [history.make_entry(run, {})], 10) == ([], [])
