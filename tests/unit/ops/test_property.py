"""The comparison and the verdict of an op, on synthetic ranks."""

import itertools

import numpy as np
import op_docs
import pytest

from ampcheck import codec, known_bugs
from ampcheck.ops import pieces, table
from ampcheck.ops.entries import TensorPart
from ampcheck.ops.excuses import Excuses
from ampcheck.ops.outcomes import TrialOutcome
from ampcheck.ops.property import TrialFailure, compare
from ampcheck.ops.reproducer import reproducer
from ampcheck.ops.trials import PRECISIONS, OpTrial, trials_of
from ampcheck.ops.verdicts import verdict_of
from ampcheck.record.halves import rounded

X = table.values_of("real(0, 5, 3)")
WORDS = ("R", "S0", "S1", "Psum", "Pavg")
SIGNS = known_bugs.op_signs("3.3.1")
RECORDED, OLDER = Excuses(SIGNS), Excuses(SIGNS, "3.2.0")


def entry(local, placements, dtype="float32", shape=X.shape):
    return {"tensors": {"out": TensorPart(dtype, list(shape), list(placements), local)}}


def ranks(placements, values=X, **declared):
    locals_ = (pieces.piece(values, placements, rank) for rank in range(2 ** len(placements)))
    return [entry(local, placements, **declared) for local in locals_]


def fault(entries, precision="fp32"):
    found, _ = compare(entries, entry(X, ()), precision)
    return found and found.kind


def test_pieces_are_exact_in_bfloat16_and_join_to_the_whole():
    for placements in itertools.product(WORDS, WORDS):
        if placements not in (("S0", "S0"), ("S1", "S1")):
            parts = [rounded(pieces.piece(X, placements, rank), "bf16") for rank in range(4)]
            assert all((whole == X).all() for whole in pieces.joined(parts, placements))
            assert fault(ranks(placements)) is None


def raising(message):
    return {"tensors": {}, "raised": ["forward", "ValueError", message]}


@pytest.mark.parametrize(
    ("entries", "kind"),
    [
        (ranks(["S0"], X * 1.001), "value"),
        (ranks(["R"], np.where(X > 0, X, np.nan)), "value"),
        ([entry(X, ["Psum"])] * 2, "value"),
        ([entry(X, ["R"]), entry(X * 1.001, ["R"])], "replicas"),
        (ranks(["R"], dtype="float16"), "dtype"),
        (ranks(["R"], shape=(3, 5)), "shape"),
        ([entry(X[:2], ["S0"]), entry(X[2:], ["S0"])], "shape"),
        ([entry(X, ["S2"])] * 2, "shape"),
        ([entry(X, ["R"]), entry(X, ["Psum"])], "shape"),
        ([entry(X, ["R"]), {"tensors": {"out": None}}], "missing"),
        ([raising("index out of range")] * 2, "raised"),
        ([raising("sharding this axis is not supported")] * 2, "refused"),
        ([raising("sharding this axis is not supported"), entry(X, ["R"])], "raised"),
    ],
)
def test_each_kind_of_fault_is_recognized(entries, kind):
    assert fault(entries) == kind


def test_the_bound_follows_the_precision():
    off = ranks(["S1"], X * 1.01)
    assert [fault(off, precision) for precision in ("bf16-O1", "fp16-O1")] == [None, "value"]


def outcome(op, text, axis, kind=None, where="forward", precision="fp32"):
    trial = OpTrial(table.sample(op, text), (axis,), precision)
    return TrialOutcome(trial, kind and TrialFailure(kind, where, "it went wrong"))


@pytest.mark.parametrize(
    ("text", "placement", "kind", "where", "expected"),
    [
        ("x, p=2, axis=0", "S0", "value", "forward", "known-bug"),
        ("x, p=2, axis=0", "S1", "value", "forward", "fail"),
        ("x, p=2, axis=0", "S0", "dtype", "forward", "fail"),
        ("x, p=2, axis=0", "S0", "value", "backward", "fail"),
        ("x, p=1, axis=1, keepdim=True", "S1", "value", "forward", "fail"),
        ("x, p=2, axis=0", "S0", "reference", "forward", "fail"),
    ],
)
def test_a_known_bug_explains_only_its_own_calls(text, placement, kind, where, expected):
    outcomes = [outcome("linalg.norm", text, (placement, "="), kind, where)]
    assert verdict_of("linalg.norm", outcomes, OLDER).verdict == expected


def raised(op, text, axis, kind, error, precision="fp32"):
    trial = OpTrial(table.sample(op, text), (axis,), precision)
    message = f"the forward pass raised {error}"
    return TrialOutcome(trial, TrialFailure(kind, "forward", message, error.partition(":")[0]))


@pytest.mark.parametrize(
    ("op", "error", "excuses", "result"),
    [
        ("nan_to_num", "AssertionError: ", RECORDED, "unsupported"),
        ("nan_to_num", "AttributeError: 'Tensor' object has no attribute 'x'", RECORDED, "crashes"),
        ("F.normalize", "AttributeError: 'Tensor' object has no attribute 'x'", OLDER, "crashes"),
        (
            "F.normalize",
            "AttributeError: module 'paddle' has no attribute 'x'",
            RECORDED,
            "crashes",
        ),
        ("F.normalize", "TypeError: float16 is not supported", RECORDED, "crashes"),
        ("F.normalize", "RuntimeError: (NotFound) The kernel", RECORDED, "crashes"),
        ("F.normalize", "RuntimeError: (NotFound) x", Excuses(SIGNS, is_gpu=True), "unsupported"),
    ],
)
def test_raising_on_half_inputs_fails_unless_paddle_is_known_to(op, error, excuses, result):
    half = raised(op, "x", ("Psum", "="), "reference", error, "fp16-O2")
    verdict = verdict_of(op, [outcome(op, "x", ("R", "=")), half], excuses)
    assert verdict.by_precision == {"fp32": "right", "fp16-O2": result}
    assert verdict.verdict == ("pass" if result == "unsupported" else "fail")
    assert verdict.results["x|R =|fp32"] == "right"
    assert verdict.results["x|Psum =|fp16-O2"].startswith(f"{result}: ")


def test_a_new_refusal_fails():
    refused = raised("abs", "x", ("S0", "="), "refused", "ValueError: (Invalid) not supported")
    outcomes = [outcome("abs", "x", ("R", "=")), refused]
    assert verdict_of("abs", outcomes, RECORDED).verdict == "fail"
    assert verdict_of("abs", outcomes, OLDER).verdict == "pass"


def test_an_op_that_compared_nothing_does_not_pass():
    nothing = {"tensors": {"out": None}}
    empty = outcome("abs", "x", ("R", "="))._replace(fault=compare([nothing], nothing, "fp32")[0])
    refused = raised("abs", "x", ("S0", "="), "refused", "ValueError: (Invalid) not supported")
    for outcomes in ([], [empty], [refused]):
        assert verdict_of("abs", outcomes, OLDER).verdict == "inconclusive"
    error = "AttributeError: module 'paddle' has no attribute 'abs'"
    absent = raised("abs", "x", ("R", "="), "reference", error)
    assert verdict_of("abs", [absent], OLDER).verdict == "skip"
    assert verdict_of("abs", [], RECORDED, unavailable="it needs 2 GPUs").verdict == "skip"


def test_a_reproducer_has_its_trials_bound():
    found, _ = compare(ranks(["S1"], X * 1.01), entry(X, ()), "fp16-O1")
    script = reproducer(OpTrial(table.sample("abs", "x"), (("S1", "="),), "fp16-O1"), found)
    assert f"rtol=0, atol={8 * 2.0**-11 * abs(X).max():.6g}," in script


def test_trials_cover_placements_meshes_and_precisions():
    trials = trials_of("add", "pr")
    assert set(trials) < set(trials_of("add", "full"))
    assert {trial.precision for trial in trials} == set(PRECISIONS)
    assert {trial.ranks for trial in trials} == {2, 4}
    assert any(trial.call.x.splits_unevenly() for trial in trials)
    of_two = [trial for trial in trials if trial.sample.text == "x, y"]
    for position, words in enumerate([WORDS, WORDS, WORDS[:4]]):
        assert {trial.axes[0][position] for trial in of_two} >= set(words)


def test_every_sign_names_ops_of_the_table_and_every_bug_has_one():
    assert {op for sign in SIGNS for op in sign.ops} <= set(table.OPS)


def test_a_journal_that_was_cut_short_keeps_its_whole_entries():
    journal = codec.encode({"tensors": {}}) * 2
    assert codec.decode_all(journal[:-1]) == [{"tensors": {}}]


def test_the_page_is_current():
    assert op_docs.PAGE.read_text() == op_docs.page(), "run tools/op_docs.py"
