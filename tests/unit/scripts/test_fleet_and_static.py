"""`ampcheck check` on scripts that use fleet or dist.to_static. Each trains several networks."""

import contextlib
import io
import json
from pathlib import Path

import pytest

from ampcheck.cli import main

FLEET_HEALTHY = {
    "tp2-sp-fp16-O2-clip": "tp2",
    "sharding2-split-fp16-O2-maingrad": "dp2-zero1",
    "dp2-pgos-fp16-clip-large": "dp2-zero3",
    "pp2-fp16-tied": "pp2",
}
FLEET_MISTAKES = {
    "tp2-clip-plainoptimizer": ("optimizer-not-distributed", "fleet.distributed_optimizer"),
    "tp2-fp16-plainscaler": ("scaler-not-distributed", "fleet.distributed_scaler"),
    "tp2-sp-unmarked": ("not-synchronised", "register_sequence_parallel_allreduce_hooks"),
    "sharding2-private-unreduced": ("not-synchronised", "reduce_gradients"),
}
COMPARISONS = {"gradients", "forward loss", "reduction", "updates", "replicas"}


def check(folder, script, *names):
    options = ["--json", "--device", "cpu", "--results", folder, "--steps", 99, "-n", 2]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["check", *map(str, (*options, Path(__file__).with_name(script), *names))])
    return dict(zip(names, json.loads(output.getvalue()), strict=True))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    names = [*FLEET_HEALTHY, *FLEET_MISTAKES, "sharding2-fused"]
    return check(tmp_path_factory.mktemp("fleet"), "fleet_loops.py", *names)


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    return check(tmp_path_factory.mktemp("static"), "static_loops.py", "fp16-clip", "dropout")


@pytest.mark.parametrize("name", FLEET_HEALTHY)
def test_a_healthy_fleet_script_passes_every_comparison(fleet, name):
    verdict = fleet[name]
    assert (verdict["verdict"], verdict["layout"]) == ("pass", FLEET_HEALTHY[name])
    assert set(verdict["checks_run"]) >= COMPARISONS | ({"tied"} if "tied" in name else set())
    assert 0 < verdict["errors"]["gradient"] < 0.05


@pytest.mark.parametrize("name", FLEET_MISTAKES)
def test_the_first_finding_names_the_missing_call(fleet, name):
    first, (kind, call) = fleet[name]["findings"][0], FLEET_MISTAKES[name]
    assert (fleet[name]["verdict"], first["kind"]) == ("fail", kind)
    assert call in first["message"]


def test_an_option_of_fleet_that_is_not_followed_is_inconclusive(fleet):
    verdict = fleet["sharding2-fused"]
    assert verdict["verdict"] == "inconclusive"
    assert "tensor_fusion" in verdict["not_checked"]["gradients"]


def test_a_static_graph_is_compared_with_fp32(static):
    verdict = static["fp16-clip"]
    assert verdict["verdict"] == "pass"
    assert set(verdict["checks_run"]) >= COMPARISONS | {"scaling", "scale schedule"}
    assert 0 < verdict["errors"]["gradient"] < 0.01


def test_a_static_graph_with_dropout_is_inconclusive(static):
    verdict = static["dropout"]
    assert verdict["verdict"] == "inconclusive"
    assert "dropout" in verdict["not_checked"]["gradients"]
    assert {"AMP is on", "replicas"} <= set(verdict["checks_run"])
