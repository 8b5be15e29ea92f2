"""`resume` cases on real ranks, with a healthy Paddle and with one that loses part of the state."""

from dataclasses import replace

import numpy as np
import pytest

from ampcheck.cases import matrix
from ampcheck.cases.case import parse_case
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.cases.support import other_layout, refusal
from ampcheck.checks import checkpoint, twins
from ampcheck.checks.evidence import Evidence
from ampcheck.running.resume import break_step


def findings(spec, trace, twin=None):
    others = {"resume": twin} if twin else {}
    evidence = Evidence(spec.case, spec.recipe, {}, trace, trace, trace, others)
    return [*checkpoint.check(evidence), *(twins.CHECKS["resume"](evidence) if twin else ())]


@pytest.mark.parametrize(
    ("name", "counter"),
    [
        ("mlp-dp2-zero1-fp16-O2-loader-dropout-resume", "incr_count"),
        ("mlp-fp16-O2-dropout-overflow-setstate", "decr_count"),
    ],
)
def test_resumed_training_is_bit_identical(bench, name, counter):
    spec = bench.spec(name)
    trace, twin = bench.train(spec), bench.unbroken(spec)

    assert findings(spec, trace, twin) == []
    assert trace.losses == twin.losses
    assert trace.role("master")["head.weight"].steps[-1] == 20
    (resumed,) = trace.ranks[-1].probes.checkpoint
    assert resumed.saved["loss scale"] != spec.recipe.initial_scale
    assert resumed.saved[f"scaler's {counter}"] > 0
    assert {"weight", "master weight", "moment1", "moment2", "beta1_pow_acc"} <= {
        role.removeprefix("loaded ") for role in trace.tensors if role.startswith("loaded ")
    }
    assert [finding.code for finding in findings(spec, twin)] == ["checkpoint/not-resumed"]


LOSSES = {
    "the loss scale is 512": "paddle.amp.GradScaler.load_state_dict = lambda *_: None",
    "the random state is": "paddle.set_rng_state = lambda *_: None",
    "the learning rate is": "paddle.optimizer.lr.LRScheduler.set_state_dict = lambda *_: None",
    "its master weight is not the one": """
        whole = paddle.optimizer.Optimizer.state_dict
        paddle.optimizer.Optimizer.state_dict = lambda self: {
            key: value for key, value in whole(self).items() if key != "master_weights"
        }
    """,
}


@pytest.mark.parametrize("message", LOSSES)
def test_state_that_is_lost_is_named(bench, message):
    bench.sabotage(LOSSES[message])
    spec = bench.spec("mlp-fp16-O2-dropout-resume", steps=9)

    first, *_, last = findings(spec, bench.train(spec), bench.unbroken(spec))

    assert message in first.message
    assert first.step == 7
    assert last.code == "checkpoint/differs"


def test_tensors_arrive_whole_under_another_layout(bench):
    spec = bench.spec("mlp-tp2-bf16-O2-relayout", steps=4)
    trace = bench.train(spec)

    saved, loaded = (
        trace.role(f"{when} moment1")["block0.up.weight"] for when in ("saved", "loaded")
    )
    assert saved.layouts[0].axes == (("dp", 2, "S0"),)
    assert loaded.layouts[0].axes == (("mp", 2, "S1"),)
    assert findings(spec, trace) == []

    loaded.values = np.flip(loaded.values, -1)
    assert [finding.code for finding in findings(spec, trace)] == ["checkpoint/tensor-not-restored"]
    loaded.layouts = [replace(loaded.layouts[0], dtype="bf16")]
    assert "is bf16, and fp32 was saved" in findings(spec, trace)[0].message
    loaded.steps = []
    assert "is missing" in findings(spec, trace)[0].message


def test_every_layout_has_another_that_can_run():
    subjects = (f"{model}-{layout}" for model in MODELS for layout in matrix.LAYOUTS)
    extras = ("", "-groups", "-submesh", "-parallelize")
    cases = list(
        matrix.supported(f"{name}-relayout{extra}" for name in subjects for extra in extras)
    )
    assert cases
    for case in cases:
        other = other_layout(case)
        assert other.ranks == case.ranks
        assert other.layout != case.layout
        assert refusal(other, MODELS[case.model]) is None


def test_a_model_of_unknown_abilities_is_only_sharded_differently():
    case = replace(parse_case("mlp-dp2-relayout"), model="mine")
    assert other_layout(case).layout == "dp2-zero1"
    assert other_layout(replace(case, zero=2)).layout == "dp2"
    grouped = replace(case, features=case.features | {"groups"})
    assert "no other layout" in refusal(grouped, MODELS["mlp"])


@pytest.mark.parametrize(("steps", "expected"), [(1, 1), (4, 2), (12, 7), (20, 12), (5000, 12)])
def test_a_run_of_any_length_has_a_step_to_resume_at(steps, expected):
    assert break_step(RunSpec(parse_case("mlp-resume"), Recipe(steps=steps), "")) == expected


def test_a_resumed_run_shows_that_its_features_were_on(bench):
    case = parse_case("llama-bf16-O1-resume-flashattn-fusedffn")
    trace = bench.train(RunSpec(case, Recipe.of(case, steps=2), MODELS["llama"].source))
    assert {"flash_attn", "swiglu"} <= set(trace.ranks[0].probes.marks)
