"""Parameters that users' models have and no built-in one has: one row, no dims, or no use."""

import json
import sys

import pytest

MODELS = """
import ampcheck

def build_thin(options):
    from paddle import nn
    wide, narrow = nn.Linear(1, 8, bias_attr=False), nn.Linear(8, 4, bias_attr=False)
    return nn.Sequential(("wide", wide), ("narrow", narrow), ("head", nn.Linear(4, 1)))

def build_scaled(options):
    from paddle import nn
    layer = nn.Linear(1, 1)
    layer.gain = layer.create_parameter([], default_initializer=nn.initializer.Constant(1))
    layer.register_forward_post_hook(lambda layer, _, outputs: outputs * layer.gain)
    return layer

def build_spare(options):
    network = build_thin(options)
    network.head.spare = network.head.create_parameter([2, 2])
    return network

def batch(rng):
    inputs = rng.normal(size=(64, 1)).astype("float32")
    return inputs, 3 * inputs

def loss(outputs, labels):
    return (outputs.astype("float32") - labels).square().mean()

thin = ampcheck.Model("thin", build_thin, batch, loss, ampcheck.Plan(None, ["wide"], ["narrow"]))
scaled = ampcheck.Model("scaled", build_scaled, batch, loss, learning_rate=0.05)
spare = ampcheck.Model("spare", build_spare, batch, loss)
"""
PLACES_NO_STATE = """
version = 1

[unplaced]
title = "No optimizer state is placed"
area = "sharding"
cases = ["mlp-dp2-fp16-O1-overflow"]
module = "paddle.distributed.auto_parallel.api"
function = "_ShardOptimizer._shard_accumulator"
old = "if param.shape[0] == 1:"
new = "if True:"
"""


@pytest.fixture
def findings(command, jobs, tmp_path):
    (tmp_path / "odd.py").write_text(MODELS)

    def judge(model, names, *fixes):
        words = [*(f"--patch={fix}" for fix in fixes), *(f"{model}-{name}" for name in names)]
        shown = command("run", "--json", f"--model=odd.py:{model}", *words).stdout
        return [verdict["findings"] for verdict in json.loads(shown)]

    yield judge
    sys.modules.pop("odd", None)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        # After a skipped first step, Paddle has yet to place the moments of a single row.
        ("thin", "dp2-fp16-O1-overflow"),
        ("thin", "tp2-fp16-O2-overflow"),
        ("scaled", "fp16-O2"),
        ("scaled", "bf16-O2-clip-resume"),
        ("spare", "bf16-O2-resume"),
    ],
)
def test_healthy_training_is_no_finding(findings, model, name):
    assert findings(model, [name]) == [[]]


@pytest.mark.usefixtures("paddle_of_the_patches")
def test_other_moments_that_are_not_placed_are_a_finding(findings, tmp_path):
    (tmp_path / "faults.toml").write_text(PLACES_NO_STATE)
    (found,) = findings("thin", ["dp2-fp16-O1-overflow"], "faults.toml:unplaced")
    named = {(item["check"], item["kind"], item["parameter"]) for item in found}
    assert named == {("placements", kind, "narrow.weight") for kind in ("moment1", "moment2")}


@pytest.mark.usefixtures("paddle_of_the_patches")
@pytest.mark.parametrize(
    ("bug", "model", "names"),
    [
        (
            "empty-shard-skips-collectives",
            "thin",
            ["dp2-zero3-fp32", "dp2-zero3-bf16-O2", "dp2-zero2-fp16-O2"],
        ),
        ("sharded-step-rejects-scalars", "scaled", ["dp2-bf16-O2"]),
        ("state-dict-takes-a-step", "spare", ["dp2-bf16-O1-resume", "dp2-bf16-O2-resume-setstate"]),
    ],
)
def test_a_known_bug_is_named_and_hides_nothing(findings, bug, model, names):
    assert [first["known_bug"] for first, *_ in findings(model, names)] == [bug] * len(names)
    assert findings(model, names, bug, "linear-gradient-not-partial") == [[]] * len(names)
