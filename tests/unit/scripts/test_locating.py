"""The search for the op at which a run first goes wrong."""

import json
from pathlib import Path

import numpy as np
import pytest

from ampcheck.cases.orders import AuditOrders
from ampcheck.checks import headroom
from ampcheck.checks.verdict import Culprit, Finding, Verdict
from ampcheck.cli import main
from ampcheck.record.halves import rounded
from ampcheck.record.probes import Probes
from ampcheck.record.trace import RankTrace, Setup, Trace
from ampcheck.running import culprits
from ampcheck.running.op_faults import Fault, History, Operand, Result

SCRIPT = Path(__file__).with_name("overflow_on_one_rank.py")
COLLECTIVE = """
import copy, sys, paddle
from ampcheck.cases.orders import AuditOrders
from ampcheck.running.op_audit import auditing

paddle.distributed.init_parallel_env()
with auditing(AuditOrders(0, True, "fp16", sys.argv[1]), list):
    total = paddle.linspace(1, 2, 50).astype("float16")
    paddle.distributed.all_reduce(total)
    received = paddle.empty([50], "float16")
    paddle.distributed.reduce_scatter(received, [total, total])
    total + received
    z = paddle.linspace(1, 2, 50).astype("float16")
    for same in z.detach(), z.clone(), z.data, copy.deepcopy(z), paddle.to_tensor(z):
        z - same
    received.copy_(z, True)
    z - received
"""


def through(values, *ops, dtype="fp16", is_one_layer=True):
    """Run (name, function) pairs in half precision, and return the last history."""
    actual = chain = np.array(values, np.float32)
    history = History()
    with np.errstate(all="ignore"):
        for order, (name, function) in enumerate(ops):
            site = Fault(Culprit("precision", name, dtype=dtype), order, is_one_layer or order)
            operands, own, chain = [Operand.of(actual, history)], function(actual), function(chain)
            actual = rounded(own, dtype)
            history = Result(site, operands, actual, own, chain, dtype).forward()
    return history


SQUARE, LOG, SIN = ("square", np.square), ("log", np.log), ("sin", np.sin)
CAST, SCALE = ("cast", np.copy), ("scale", lambda x: 0.37 * x)


@pytest.mark.parametrize(
    ("values", "ops", "kind", "op"),
    [
        ([1, 300], [CAST, SQUARE, SCALE, SIN], "overflow", "square"),
        (
            [1, 300],
            [SQUARE, ("divide", np.reciprocal), ("rsqrt", lambda x: x**-0.5)],
            "overflow",
            "square",
        ),
        ([1, 2**-14], [SQUARE, SCALE, LOG], "underflow", "square"),
        ([2**-14, 2**-15], [CAST, SQUARE], "underflow", "square"),
        (range(4090, 4100), [CAST, SCALE, SIN], "precision", "cast"),
        (range(1000, 1100), [CAST, SCALE, SIN], "precision", "scale"),
    ],
)
def test_the_culprit_is_the_op_where_the_error_began(values, ops, kind, op):
    culprit = through(list(values), *ops).cause.culprit
    assert (culprit.kind, culprit.op, culprit.is_amp) == (kind, op, True)


def test_a_layer_that_only_enlarges_an_earlier_rounding_is_not_the_culprit():
    culprit = through(list(range(1000, 1100)), SCALE, SIN, is_one_layer=False).cause.culprit
    assert (culprit.op, culprit.shown_by.split()[0]) == ("scale", "sin")


def test_ordinary_rounding_has_no_culprit():
    assert through([0.3, 1.7, 2.9], SQUARE, SCALE, SIN, dtype="bf16").cause is None


def test_a_nan_that_fp32_makes_too_is_not_blamed_on_half_precision():
    culprit = through([1, -1], SCALE, LOG, SIN).cause.culprit
    verdict = Verdict("train.py", "fail", findings=[Finding("loss", "not-finite", "")])
    culprits.report(verdict, culprits.RankAudit([], culprit), fp32_fails=False)
    assert (verdict.culprit.op, verdict.culprit.is_amp) == ("log", False)
    assert "AMP is not the cause" in verdict.findings[0].message


@pytest.mark.parametrize(
    ("kind", "outcome"), [("underflow", "fail"), ("precision", "inconclusive")]
)
def test_an_op_out_of_range_settles_a_mismatch_that_was_put_down_to_noise(kind, outcome):
    doubt = Finding("gradients", "mismatch", "", inconclusive=True)
    verdict = Verdict("train.py", "inconclusive", findings=[doubt])
    audit = culprits.RankAudit([], Culprit(kind, "matmul", "backward", dtype="fp16", error=0.5))
    culprits.report(verdict, audit, fp32_fails=False)
    assert verdict.verdict == outcome


@pytest.mark.parametrize("codes", [[], ["loop/still-scaled", "loss/not-finite"]])
def test_a_healthy_run_or_a_mistake_in_the_loop_gets_no_search(codes, tmp_path):
    verdict = Verdict("train.py", "fail", findings=[Finding(*c.split("/"), "") for c in codes])
    assert culprits.audits(verdict, "fp16", tmp_path) == []


def test_a_systematic_error_is_first_sought_at_the_first_step_that_was_applied(tmp_path):
    findings = [Finding("gradients", "systematic", "", step=3)]
    verdict = Verdict("train.py", "fail", findings=findings, loss_scales=[8, 4, 4, 4])
    assert [orders.step for orders in culprits.audits(verdict, "fp16", tmp_path)] == [1, 3]


@pytest.mark.parametrize(("direction", "step"), [("forward", 0), ("backward", 2)])
def test_an_overflow_that_the_first_scale_may_cause_is_sought_at_the_lowest(direction, step):
    findings = [Finding("scaling", "stuck", "", step=0)]
    verdict = Verdict("train.py", "fail", findings=findings, loss_scales=[4, 2, 1])
    for orders in culprits.audits(verdict, "fp16", Path()):
        culprit = Culprit("overflow", "divide", direction, step=orders.step, dtype="fp16")
        if not verdict.culprit:
            culprits.report(verdict, culprits.RankAudit([], culprit), fp32_fails=False)
    assert verdict.culprit.step == step


@pytest.mark.parametrize(
    ("peak", "said"), [(3e4, "reaches 3e+04 at step 70"), (1e-6, "stays under 1e-06"), (50.0, "")]
)
def test_headroom_is_shown_only_near_a_limit(peak, said):
    ranks = [RankTrace(probes=Probes(peaks={"a": seen})) for seen in [(peak / 9, 0), (peak, 70)]]
    verdict = Verdict("train.py", "pass")
    headroom.add_peaks(Trace(Setup({}), ranks, {}), verdict)
    assert [(kept.value, kept.step) for kept in verdict.peaks] == [(peak, 70)]
    assert [said in note for note in verdict.notes] == [True] * bool(said)


def test_what_a_collective_or_a_copy_puts_in_a_tensor_is_no_error_of_an_op(tmp_path):
    (script := tmp_path / "sums.py").write_text(COLLECTIVE)
    (folder := tmp_path / "audit").mkdir()
    assert main(["launch", "--device", "cpu", str(script), str(folder)]) == 0
    assert len(list(folder.iterdir())) == 2
    assert culprits.read(AuditOrders(0, True, "fp16", str(folder))).culprit is None


def test_the_first_finding_names_the_op_its_line_and_the_rank_where_it_began(tmp_path, capsys):
    options = ["--json", "--device", "cpu", "--results", str(tmp_path), "-n", "2"]
    assert main(["check", *options, str(SCRIPT)]) == 1
    (verdict,) = json.loads(capsys.readouterr().out)
    culprit, first = verdict["culprit"], verdict["findings"][0]
    assert (first["check"], first["kind"]) == ("culprit", "overflow")
    assert (first["step"], first["ranks"]) == (1, [1])
    assert (culprit["op"], culprit["layer"], culprit["is_amp"]) == ("matmul", "scores", True)
    assert (
        "paddle.matmul" in SCRIPT.read_text().splitlines()[int(culprit["line"].split(":")[1]) - 1]
    )
    assert "fp16 ends at 65,504" in first["message"]
    own = {layer["layer"]: float(layer["own"]) for layer in verdict["layers"]}
    assert own["first"] < 0.01
    assert own["scores"] == float("inf")
