"""From the micro-batches to the optimizer: accumulation, reduction, clipping and the baseline."""

import numpy as np
import pytest

UP, BIAS = "block0.up.weight", "block1.down.bias"


@pytest.mark.parametrize("factor", [0, -1, 0.5, 2])
@pytest.mark.parametrize("name", [UP, BIAS])
def test_a_wrong_gradient_is_named_with_its_step_and_ranks(split, name, factor):
    split.values("gradient", name, 1)[:] *= factor
    finding = split.finding("gradients/mismatch")
    assert (finding.step, finding.parameter, finding.ranks) == (1, name, (0, 1))


def test_a_wrong_backward_pass_shows_only_against_the_baseline(sharded):
    sharded.values("raw", UP, 2, sharded.evidence.replay)[:] *= 2
    sharded.values("raw", UP, 2, sharded.evidence.noisy[0])[:] *= 2
    assert sharded.codes() == ["gradients/mismatch"]
    errors = sharded.verdict().layer_errors
    assert max(errors, key=errors.get) == UP


def test_the_earliest_of_several_is_named_and_the_rest_counted(split):
    split.values("gradient", UP, 5)[:] *= 9
    split.values("gradient", BIAS, 2)[:] *= 3
    finding = split.finding("gradients/mismatch")
    assert (finding.step, finding.parameter) == (2, BIAS)
    assert "1 more like it" in finding.message


@pytest.mark.parametrize("step", [None, 7])
def test_reports_a_gradient_that_never_reaches_the_optimizer(split, step):
    split.drop("gradient", BIAS, step)
    assert split.place("gradients/missing") == (step or 0, BIAS)


def test_all_zero_gradients_are_inconclusive(split):
    for series in (
        *split.trace.role("gradient").values(),
        *split.evidence.replay.role("raw").values(),
    ):
        series.values[:] = 0
    assert "gradients/near-zero" in split.codes()
    assert "gradient" not in split.verdict().usage


def test_one_near_zero_gradient_is_not_compared_by_ratio_but_must_stay_small(split):
    split.evidence.replay.role("raw")[BIAS].values[:] *= 1e-9
    split.evidence.noisy[0].role("raw")[BIAS].values[:] *= 1e-9
    received = split.trace.role("gradient")[BIAS].values
    assert split.finding("gradients/mismatch").parameter == BIAS
    received *= -1e-9
    assert "gradients/mismatch" not in split.codes()
    assert any(BIAS in note and "near zero" in note for note in split.verdict().notes)


def test_a_reduction_error_too_small_for_the_baseline_fails(sharded):
    sharded.values("gradient", UP, 8)[:] *= 1.001
    assert sharded.place("reduction/mismatch") == (8, UP)
    assert "gradients/mismatch" not in sharded.codes()


def test_reports_a_gradient_that_is_still_scaled(recomputed):
    recomputed.values("gradient", UP, 3)[:] *= recomputed.ranks[0].scales[3]
    assert recomputed.place("reduction/mismatch") == (3, UP)


def test_reports_a_clip_that_does_nothing(scaled):
    unclipped = scaled.values("raw", UP, 1) / scaled.ranks[0].scales[1]
    scaled.values("gradient", UP, 1)[:] = unclipped
    assert scaled.place("clipping/mismatch") == (1, UP)


def test_reports_a_clip_that_scales_a_small_gradient_up(scaled):
    received = [scaled.values("gradient", name, 3) for name in scaled.trace.role("gradient")]
    norm = np.sqrt(sum(np.sum(values**2) for values in received))
    assert norm < 0.9 * scaled.trace.setup.clip_norm
    for values in received:
        values *= scaled.trace.setup.clip_norm / norm
    assert scaled.finding("clipping/mismatch").step == 3


def test_a_clip_that_never_fired_is_inconclusive(scaled):
    scaled.trace.setup.clip_norm = 1e9
    assert "clipping/never-fired" in scaled.codes()


def test_reports_a_lost_micro_batch(sharded):
    sharded.values("raw", UP, 4)[:] -= sharded.values("micro2", UP, 4)
    assert sharded.place("accumulation/mismatch") == (4, UP)


def test_reports_master_gradients_that_are_added_with_the_precision_of_bf16(sharded):
    sharded.values("raw", UP, 4)[:] *= 1 + 2.0**-9
    assert sharded.place("accumulation/mismatch") == (4, UP)


def test_reports_a_gradient_that_outlives_clear_grad(sharded):
    sharded.ranks[1].uncleared.append((1, BIAS))
    assert sharded.place("accumulation/uncleared") == (1, BIAS)
