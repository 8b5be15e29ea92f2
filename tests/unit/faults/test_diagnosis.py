"""The diagnosis adds notes to a verdict, and never takes its place."""

from types import SimpleNamespace

import pytest

from ampcheck.cases.case import parse_case
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import UsageError
from ampcheck.running.diagnosis import diagnose

WRONG = Finding("gradients", "mismatch", "", step=0)


def refuse(*_):
    raise UsageError("no such parameter")


@pytest.fixture
def notes(tmp_path):
    def notes(examine, finding=WRONG):
        spec = RunSpec(parse_case("mlp-dp2-fp16-O1"), Recipe(), "")
        runs = SimpleNamespace(shared=refuse, launcher=None)
        return diagnose(runs, examine, spec, Verdict("", "fail", findings=[finding]), tmp_path)

    return notes


def test_each_part_that_raises_becomes_a_note(notes):
    assert notes(refuse) == [
        f"The diagnosis could not {task}: UsageError: no such parameter"
        for task in (
            "tell the layout from the precision",
            "search for the op at fault",
            "watch the ops",
            "compare the layers",
        )
    ]


def test_a_half_that_proves_nothing_is_not_said_to_pass(notes):
    hidden = Finding("gradients", "no-proof", "", inconclusive=True)
    blame = notes(lambda *_: Verdict("", "inconclusive", findings=[hidden]))[0]
    assert blame.startswith("The cause is unknown: this layout in fp32 is inconclusive")


def test_a_curve_that_drifts_blames_no_gradient(notes):
    drift = Finding("loss", "mismatch", "", step=9)
    assert "drifted apart" in notes(lambda *_: Verdict("", "pass"), drift)[-1]
