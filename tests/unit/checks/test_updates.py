"""The optimizer's step, and the replicas and twins that must have the same bits after it."""

import copy

import numpy as np
import pytest

UP, BIAS = "block0.up.weight", "block1.down.bias"


@pytest.mark.parametrize("fixture", ["scaled", "loaded", "sharded"])
def test_reports_a_learning_rate_that_is_off_by_one_percent(exhibit, fixture):
    changed = exhibit(fixture)
    changed.trace.setup.learning_rate *= 1.01
    assert changed.finding("updates/weight").facts["setting"] == "learning rate"
    for rates in changed.ranks[0].rates.values():
        rates[0] *= 1.01
    assert "float64" in changed.finding("updates/weight").message


def test_reports_weight_decay_that_is_lost(scaled):
    scaled.trace.setup.rules[UP].weight_decay = 0.0
    lost, unexplained = scaled.verdict().findings
    assert lost.facts["setting"] == "weight decay"
    assert (unexplained.code, unexplained.parameter) == ("updates/weight", UP)


def test_reports_a_master_weight_that_stands_still(split):
    split.values("master", UP, 6)[:] = split.values("master", UP, 5)
    assert split.place("updates/weight") == (5, UP)


@pytest.mark.parametrize("role", ["moment1", "moment2"])
def test_reports_a_moment_that_is_off_by_a_thousandth(split, role):
    split.values(role, UP, 10)[:] *= 1.001
    assert split.place(f"updates/{role}") == (9, UP)


def test_reports_a_half_weight_that_lags_behind_its_master(split):
    split.values("weight", UP, 6)[:] = split.values("weight", UP, 5)
    assert split.place("updates/stale-weight") == (5, UP)


def test_reports_an_optimizer_without_moments(split):
    split.drop("moment2", BIAS)
    assert split.place("updates/no-state") == (0, BIAS)


@pytest.mark.parametrize("role", ["weight", "moment1", "moment2"])
def test_reports_a_skipped_step_that_changes_one_number(scaled, role):
    skipped = scaled.evidence.recipe.planted_overflows[1]
    scaled.values(role, UP, skipped + 1).flat[0] *= 1 + 2.0**-20
    finding = scaled.finding("updates/skipped-step-changed")
    assert (finding.step, finding.parameter) == (skipped, UP)
    assert role in finding.message


@pytest.mark.parametrize(
    ("role", "blamed_step"),
    [("weight", 4), ("master", 4), ("moment1", 4), ("moment2", 4), ("gradient", 5), ("drawn", 5)],
)
def test_differing_replicas_are_reported_at_the_step_of_their_update(split, role, blamed_step):
    split.trace.role(role)[BIAS].disagreements.append((5, (0, 1)))
    finding = split.finding(f"replicas/{role}")
    assert (finding.step, finding.parameter, finding.ranks) == (blamed_step, BIAS, (0, 1))


@pytest.mark.parametrize(("code", "field"), [("loss", "losses"), ("scale", "scales")])
def test_reports_ranks_that_disagree_in_the_last_bit(scaled, code, field):
    numbers = getattr(scaled.ranks[0], field)
    numbers[2] = float(np.nextafter(numbers[2], np.inf))
    assert scaled.finding(f"replicas/{code}").step == 2


@pytest.mark.parametrize(
    ("word", "code"),
    [
        ("repeat", "determinism/differs"),
        ("recompute", "recompute/differs"),
        ("resume", "checkpoint/differs"),
    ],
)
@pytest.mark.parametrize("role", ["gradient", "weight", "master", "moment2"])
def test_reports_a_twin_that_differs_in_one_bit(split, word, code, role):
    twin = split.evidence.twins["repeat"]
    split.swap(twins={word: twin})
    split.claim(features=frozenset({"lazy", word}))
    split.values(role, UP, 13, twin).flat[3] *= 1 + 2.0**-23
    assert split.place(code) == (13, UP)


@pytest.mark.parametrize("field", ["losses", "scales"])
def test_reports_a_twin_with_another_loss_or_scale(recomputed, field):
    getattr(recomputed.evidence.twins["recompute"].ranks[0], field)[17] *= 2
    assert recomputed.place("recompute/differs") == (17, None)


def test_a_static_graph_need_only_be_close_to_its_dygraph_twin(sharded):
    twin = copy.deepcopy(sharded.trace)
    sharded.swap(twins={"static": twin})
    sharded.claim(features=frozenset({"accum", "static"}))
    twin.ranks[-1].losses[3] += 1e-7
    sharded.values("gradient", UP, 0, twin)[:] *= 1 + 1e-6
    assert sharded.codes() == []
    twin.ranks[-1].losses[3] += 1
    sharded.values("gradient", UP, 0, twin)[:] *= 2
    assert sharded.finding("static/loss").step == 3
    assert sharded.place("static/gradient") == (0, UP)
    assert "floor" not in sharded.finding("static/gradient").facts
    sharded.claim(features=frozenset({"accum", "static", "gradadd"}))
    assert "floor" in sharded.finding("static/gradient").facts
