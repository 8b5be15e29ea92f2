import copy
import math

import pytest

from ampcheck.checks.review import sample_requests


def set_loss(exhibit, step, value):
    for rank in exhibit.ranks:
        rank.losses[step] = value


@pytest.mark.parametrize("side", [-1, 1])
def test_a_loss_passes_inside_the_band_and_fails_outside(sharded, side):
    verdict = sharded.verdict()
    expected, band = verdict.baseline_losses[12], verdict.loss_band[12]
    set_loss(sharded, 12, expected + side * 0.99 * band)
    assert "loss/mismatch" not in sharded.codes()
    set_loss(sharded, 12, expected + side * 1.01 * band)
    assert "loss/mismatch" in sharded.codes()


def test_a_mismatch_gives_the_first_step_both_values_and_the_bound(sharded):
    set_loss(sharded, 19, 50.0)
    set_loss(sharded, 6, 12.5)
    finding, verdict = sharded.finding("loss/mismatch"), sharded.verdict()
    assert finding.step == 6
    for number in ("12.5", f"{verdict.baseline_losses[6]:.7g}", f"{verdict.loss_band[6]:.3g}"):
        assert number in finding.message


@pytest.mark.parametrize("loss", [math.nan, math.inf, None])
@pytest.mark.parametrize("baseline_too", [False, True])
def test_a_loss_that_is_not_finite_fails(sharded, loss, baseline_too):
    set_loss(sharded, 9, loss)
    if baseline_too:
        sharded.evidence.baseline.ranks[0].losses[9] = loss
    assert sharded.finding("loss/mismatch").step == 9
    assert sharded.verdict().usage["loss"] == math.inf


def test_the_validation_loss_is_compared_too(sharded):
    for rank in sharded.ranks:
        rank.validation_loss += 1
    assert sharded.codes() == ["loss/validation"]


def test_a_run_that_is_shorter_than_its_baseline_fails(sharded):
    sharded.evidence.baseline.ranks[0].losses.append(0.1)
    assert sharded.finding("loss/incomplete").step == 20


@pytest.mark.parametrize("model", ["mlp", "mine"])
def test_a_flat_loss_gets_a_note_and_unmoved_weights_are_inconclusive(sharded, model):
    sharded.claim(model=model)
    for rank in (*sharded.ranks, *sharded.evidence.baseline.ranks):
        rank.losses[:] = [1.386] * 20
    assert "loss/no-learning" not in sharded.codes()
    assert any("proves little" in note for note in sharded.verdict().notes)
    for role in ("weight", "master"):
        for series in sharded.trace.role(role).values():
            series.values[:] = series.values[0]
    assert sharded.finding("loss/no-learning").inconclusive


def test_each_loss_is_compared_at_the_same_weights_whatever_the_band(sharded):
    sharded.swap(bounds={**sharded.evidence.bounds, "loss_atol": 9.0})
    set_loss(sharded, 4, sharded.trace.losses[4] + 0.1)
    assert "loss/mismatch" not in sharded.codes()
    assert set(sharded.finding("loss/forward").facts) >= {"error", "floor", "bound"}


def test_the_band_widens_as_far_as_noisy_baselines_drift(sharded):
    noisy = copy.deepcopy(sharded.evidence.baseline)
    sharded.evidence.baseline.ranks[0].losses[15] += 0.2
    assert sharded.codes() == ["loss/mismatch"]
    sharded.swap(noisy_baselines=[noisy])
    assert sharded.codes() == []
    sharded.swap(bounds={**sharded.evidence.bounds, "loss_floors": 0})
    assert sharded.codes() == ["loss/mismatch"]


def test_a_rare_jump_among_the_stronger_noisy_baselines_widens_the_band_from_its_step_on(sharded):
    smooth, jumping = (copy.deepcopy(sharded.evidence.baseline) for _ in range(2))
    jumping.ranks[0].losses[15] += 0.2
    sharded.evidence.baseline.ranks[0].losses[15] += 0.2
    sharded.swap(twins={"fp32 baseline": smooth}, noisy_baselines=[smooth])
    sharded.swap(extra_baselines=[smooth] * 3)
    assert sharded.codes() == ["loss/mismatch"]
    sharded.swap(extra_baselines=[smooth] * 3 + [jumping])
    assert sharded.codes() == []
    sharded.evidence.baseline.ranks[0].losses[14] += 0.2
    assert sharded.finding("loss/mismatch").step == 14


def test_a_fused_run_may_drift_from_the_unfused_one_only_as_far_as_noise_does(sharded):
    twin, noisy = copy.deepcopy(sharded.trace), copy.deepcopy(sharded.evidence.baseline)
    sharded.swap(twins={"fusion": twin})
    sharded.claim(features=sharded.evidence.case.features | {"fusedffn"})
    assert "fusion/loss" not in sharded.codes()
    for rank in twin.ranks:
        rank.losses[15] += 0.2
    assert set(sharded.finding("fusion/loss").facts) >= {"error", "floor", "bound"}
    assert "curve" in sample_requests(sharded.evidence)
    noisy.ranks[0].losses[15] += 0.05
    sharded.swap(noisy_baselines=[noisy])
    assert "fusion/loss" not in sharded.codes()


def test_a_run_that_only_overflows_gets_no_advice_on_learning(scaled):
    for rank in scaled.ranks:
        rank.overflowed[:], rank.stepped[:] = [True] * 20, [False] * 20
    scaled.evidence.baseline.ranks[0].losses[:] = [1.386] * 20
    assert "scaling/too-few-steps" in scaled.codes()
    assert "loss/no-learning" not in scaled.codes()
