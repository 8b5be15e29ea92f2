"""The search for a cure, with made-up results in place of the script's runs."""

from types import SimpleNamespace

import pytest

from ampcheck.checks.verdict import Culprit, Finding, Verdict
from ampcheck.scripts import candidates, curing, precisions
from ampcheck.scripts.changes import ChangeReport
from ampcheck.scripts.trials import Trial

WORK = {"linear_v2": 80, "matmul": 20}


def trial(outcome, culprit=None, code="loss/not-finite", half_work=WORK, digest=""):
    findings = [Finding(*code.split("/"), "it is wrong")] * (outcome != "pass")
    report = ChangeReport("float16", "O2", 1024.0, {"Net"}, half_work, 100, {"Here": "code"})
    return Trial([Verdict("a.py", outcome, findings=findings, culprit=culprit)], report, digest)


def overflow(op, layer="blocks.0.attention"):
    return Culprit("overflow", op, layer=layer, layer_class="Attention")


def search(failed, result_of, most_runs=40):
    """A trial takes one run, and two more if it gets past the screen."""

    def run(name, change, locates, screen):
        trials.runs += 1
        screen(result := result_of(change))
        trials.runs += 2
        return result

    check = SimpleNamespace(launcher=SimpleNamespace(notify=print))
    trials = SimpleNamespace(runs=1, run=run, check=check)
    return curing.search(trials, failed, most_runs)


@pytest.mark.parametrize(
    ("culprit", "smallest"),
    [
        (overflow("matmul"), "matmul_v2 on the black list"),
        (overflow("linear_v2"), "layer blocks.0.attention kept in fp32"),
        (overflow("cast"), "layer blocks.0.attention kept in fp32"),
        (Culprit("overflow", "cast", layer_class="Loss"), "layer Loss kept in fp32"),
        (Culprit("overflow", "cast", layer_class="Net"), "level O1"),
        (Culprit("underflow", "cast", "backward"), "a loss scale of 65536"),
        (None, "master gradients"),
    ],
)
def test_the_smallest_candidate_comes_first(culprit, smallest):
    assert str(candidates.first(trial("fail", culprit))[0]) == smallest


@pytest.mark.parametrize(
    ("result", "reason", "runs_each"),
    [
        (trial("inconclusive"), "it is wrong", 3),
        (trial("pass", half_work={}), "no matmul or convolution in half precision", 1),
        (trial("pass", digest="same"), "the same numbers", 1),
    ],
)
def test_what_proves_nothing_is_no_cure(result, reason, runs_each):
    cure = search(trial("fail", overflow("matmul"), digest="same"), lambda _: result)
    assert not cure.change
    assert all(reason in why for why in cure.rejected.values())
    assert cure.runs == 1 + runs_each * len(cure.rejected) > 1


def test_a_failure_that_moves_to_the_next_block_is_cured_in_all_blocks():
    def result_of(change):
        is_cured = change.fp32_layers == ("blocks.*.attention",)
        return trial("pass") if is_cured else trial("fail", overflow("cast", "blocks.1.attention"))

    cure = search(trial("fail", overflow("cast")), result_of)
    assert cure.change == "layer blocks.*.attention kept in fp32"
    assert (list(cure.rejected), cure.lines) == (
        ["layer blocks.0.attention kept in fp32"],
        "# Here:\ncode",
    )


def test_the_search_stops_at_its_limit_and_lists_what_is_left():
    cure = search(trial("fail", overflow("matmul")), lambda _: trial("fail"), most_runs=8)
    assert cure.runs == 7
    assert cure.rejected["dtype bfloat16"] == "not tried within the limit of 8 runs"


@pytest.mark.parametrize(
    ("failed", "reason"),
    [
        (trial("fail", Culprit("nan", "log", is_amp=False)), "is not the cause"),
        (trial("fail", code="loop/not-cleared"), "in the training loop"),
        (trial("inconclusive", code="run/no-evidence"), "could not be proved"),
    ],
)
def test_no_cure_is_sought_where_precision_is_not_the_cause(failed, reason):
    assert reason in curing.why_incurable(failed)


def test_a_training_in_another_precision_does_not_pass_as_the_one_tried():
    verdicts = [
        Verdict("a.py", "pass", precision=precision, checks_run=["gradients"])
        for precision in ("fp32", "bf16-O2", "bf16-O1")
    ]
    check = SimpleNamespace(launcher=SimpleNamespace(notify=print))
    trials = SimpleNamespace(run=lambda *_: Trial(verdicts), check=check)
    outcomes = [verdict.verdict for verdict, _ in precisions.tried(trials, "bf16-O2", None)]
    assert outcomes == ["inconclusive", "pass", "inconclusive"]
