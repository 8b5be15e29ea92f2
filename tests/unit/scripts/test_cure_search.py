"""The search for a cure, with made-up results in place of the script's runs."""

from types import SimpleNamespace

import pytest

from ampcheck.checks.verdict import Culprit, Finding, Verdict
from ampcheck.scripts import candidates, curing, precisions
from ampcheck.scripts.changes import ChangeReport, joined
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

    def run(name, change, screen):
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
        (Culprit("overflow", "cast", layer_class="Net"), "the own code of Net kept in fp32"),
        (Culprit("overflow", "square"), "the network's outputs cast to fp32"),
        (Culprit("overflow", "cast", "backward", fp32_value=1e5), "a loss scale of 32"),
        (Culprit("overflow", "rsqrt", "backward", "a", fp32_value=1e8), "rsqrt on the black list"),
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
        (trial("pass", half_work={}), "only 0.0% of the matmul", 1),
        (trial("pass", half_work={"matmul": 9}), "only 9.0% of the matmul", 1),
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


def test_a_higher_scale_whose_gradients_vanish_in_unscaling_gets_master_gradients_too():
    in_unscaling = Culprit("underflow", "check_finite_and_unscale", "update")

    def result_of(change):
        return trial("pass") if change.master_grad else trial("fail", in_unscaling)

    cure = search(trial("fail", Culprit("underflow", "cast", "backward")), result_of)
    assert cure.change == "master gradients and a loss scale of 65536"


def test_a_change_that_the_script_has_no_way_to_make_is_no_cure():
    (result := trial("pass")).report.unsettable = "dtype"
    cure = search(trial("fail", overflow("matmul")), lambda _: result)
    assert (cure.change, set(cure.rejected.values())) == (
        "",
        {"paddle.Model has no way to set dtype"},
    )


def test_the_lines_of_every_stage_are_kept():
    stages = [{"Top": f"shared\n\n\n{own}", "Here": f"{own}()"} for own in ("first", "last")]
    assert joined([ChangeReport(edits=edits) for edits in stages * 2]).edits == {
        "Top": "shared\n\n\nfirst\n\n\nlast",
        "Here": "first()\nlast()",
    }


def test_missing_master_weights_are_first_tried_alone():
    failed = trial("fail", Culprit("precision", "update", "update"), "updates/rounded-away")
    failed.verdicts[0].not_checked["updates"] = "the half weights have no master weights"
    assert str(candidates.first(failed)[0]) == "master weights"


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


def test_a_cure_is_sought_where_underflow_may_have_left_no_proof():
    assert curing.why_incurable(trial("inconclusive", code="gradients/no-proof")) == ""


def tried(precision, *verdicts, **report):
    check = SimpleNamespace(launcher=SimpleNamespace(notify=print))
    trials = SimpleNamespace(
        run=lambda *_: Trial(list(verdicts), ChangeReport(**report)), check=check
    )
    return [verdict for verdict, _ in precisions.tried(trials, precision, None)]


def test_a_training_in_another_precision_does_not_pass_as_the_one_tried():
    verdicts = [
        Verdict("a.py", "pass", precision=precision, checks_run=["gradients"])
        for precision in ("fp32", "bf16-O2", "bf16-O1")
    ]
    outcomes = [verdict.verdict for verdict in tried("bf16-O2", *verdicts)]
    assert outcomes == ["inconclusive", "pass", "inconclusive"]


def test_a_static_graph_is_told_where_its_precision_is_set():
    static = Verdict("a.py", "fail", precision="bf16-O1", features=["static"])
    assert "strategy.amp" in curing.why_incurable(Trial([static]))
    (verdict,) = tried("fp16-O1", static)
    assert verdict.verdict == "inconclusive"
    assert "strategy.amp" in verdict.findings[0].message


def test_a_script_is_not_blamed_for_a_scaler_that_could_not_be_added():
    findings = [Finding("loop", "no-scaler", "")]
    (verdict,) = tried("fp16-O1", Verdict("a.py", "fail", precision="fp16-O1", findings=findings))
    assert verdict.verdict == "inconclusive"
    assert "enable=False" in verdict.findings[0].message


def test_a_network_whose_own_code_stayed_outside_auto_cast_does_not_pass():
    passed = Verdict("a.py", "pass", precision="fp16-O1", checks_run=["gradients"])
    (verdict,) = tried("fp16-O1", passed, bypassed="Net.forward")
    assert (verdict.verdict, "Net.forward" in verdict.findings[0].message) == ("inconclusive", True)
