"""`ampcheck check` on scripts that use fleet or dist.to_static. Each trains several networks."""

import contextlib
import io
import json
from pathlib import Path
from unittest import mock

import pytest

from ampcheck.cli import main

HEALTHY = {
    "static-fp16-clip-momentum": "dp2",
    "static-fp16-merge": "dp2",
    "tp2-sp-fp16-O2-clip": "tp2",
    "sharding2-split-fp16-O2-maingrad": "dp2-zero1",
    "dp2-pgos-fp16-clip-large": "dp2-zero3",
    "pp2-fp16-tied": "pp2",
}
MISTAKES = {
    "static-fp16-wrong": ("gradients/mismatch", ""),
    "static-samerows": ("loader/not-a-partition", "DistributedBatchSampler"),
    "tp2-fp16-wrong": ("gradients/mismatch", ""),
    "sharding2-samerows": ("loader/not-a-partition", "DistributedBatchSampler"),
    "tp2-clip-plainoptimizer": ("loop/optimizer-not-distributed", "fleet.distributed_optimizer"),
    "tp2-fp16-plainscaler": ("loop/scaler-not-distributed", "fleet.distributed_scaler"),
    "dp2-fp16-O2-maingrad-plainscaler": ("loop/scaler-misses-main-grad", "distributed_scaler"),
    "tp2-sp-unmarked": ("loop/not-synchronised", "register_sequence_parallel_allreduce_hooks"),
    "sharding2-private-unreduced": ("loop/not-synchronised", "reduce_gradients"),
}
NOT_FOLLOWED = {"static-dropout": "dropout", "sharding2-fused": "tensor_fusion"}
HEALTHY_ON_FOUR = {
    "tp2-pp2-fp16-O2-clip-maingrad": "tp2-pp2",
    "pp4-vpp-fp16": "pp4",
    "dp2-sharding2-fp16-clip": "dp4-zero1",
    "sharding4-private-clip": "dp4-zero1",
    "dp4-os-O2-clip": "dp4-zero2",
    "dp4-osg-fp16-clip": "dp4-zero2",
    "tp2-sharding2-split-O2-maingrad-clip": "dp2-tp2-zero1",
    "dp2-tp2-fp16-blockonly": "dp2-tp2",
}
MISTAKES_ON_FOUR = {
    "dp2-sharding2-samerows": ("loader/not-a-partition", "DistributedBatchSampler"),
    "tp2-pp2-fp16-wrong": ("gradients/mismatch", ""),
}
COMPARISONS = {"gradients", "forward loss", "reduction", "updates", "replicas", "rows"}


def check(folder, ranks, names):
    names = sorted(names, key=lambda name: not name.startswith("static"))
    options = ["--json", "--device", "cpu", "--results", folder, "--steps", 999, "-n", ranks]
    script = Path(__file__).with_name("fleet_loops.py")
    # The search for a culprit has tests of its own, and would run every training again.
    without_search = mock.patch("ampcheck.scripts.checking.locate")
    with without_search, contextlib.redirect_stdout(io.StringIO()) as output:
        main(["check", *map(str, (*options, script, *names))])
    names.sort(key=lambda name: name.startswith("static"))  # their verdicts come last
    return dict(zip(names, json.loads(output.getvalue()), strict=True))


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    return check(tmp_path_factory.mktemp("two"), 2, [*HEALTHY, *MISTAKES, *NOT_FOLLOWED])


@pytest.fixture(scope="module")
def on_four(tmp_path_factory):
    return check(tmp_path_factory.mktemp("four"), 4, [*HEALTHY_ON_FOUR, *MISTAKES_ON_FOUR])


@pytest.fixture
def verdict(request, name):
    is_on_four = name in HEALTHY_ON_FOUR | MISTAKES_ON_FOUR
    return request.getfixturevalue("on_four" if is_on_four else "on_two")[name]


def nightly(names):
    return [pytest.param(name, marks=pytest.mark.nightly) for name in names]


@pytest.mark.parametrize("name", [*HEALTHY, *nightly(HEALTHY_ON_FOUR)])
def test_a_healthy_script_passes_every_comparison(verdict, name):
    layout = (HEALTHY | HEALTHY_ON_FOUR)[name]
    assert (verdict["verdict"], verdict["findings"], verdict["layout"]) == ("pass", [], layout)
    assert set(verdict["checks_run"]) >= COMPARISONS | ({"tied"} if "tied" in name else set())
    assert "static" in name or "layer dtypes" in verdict["checks_run"]
    assert "fp16" not in name or {"scaling", "scale schedule"} <= set(verdict["checks_run"])
    assert 0 < verdict["errors"]["gradient"] < (0.01 if "static" in name else 0.05)


@pytest.mark.parametrize("name", [*MISTAKES, *nightly(MISTAKES_ON_FOUR)])
def test_the_first_finding_names_the_mistake(verdict, name):
    first, (code, words) = verdict["findings"][0], (MISTAKES | MISTAKES_ON_FOUR)[name]
    assert (verdict["verdict"], f"{first['check']}/{first['kind']}") == ("fail", code)
    assert words in first["message"]


@pytest.mark.parametrize(("name", "option"), NOT_FOLLOWED.items())
def test_an_option_that_is_not_followed_is_inconclusive(verdict, option):
    assert verdict["verdict"] == "inconclusive"
    assert option in verdict["not_checked"]["gradients"]
    assert "AMP is on" in verdict["checks_run"]
    assert option != "dropout" or "replicas" in verdict["checks_run"]
