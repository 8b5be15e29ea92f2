"""The reference kernels compute what the plain ops do, with the dtypes and limits of a GPU's."""

import numpy as np
import pytest

ROUNDING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


@pytest.fixture
def outcomes(probe):
    return probe("reference")[0]


@pytest.mark.parametrize(
    "name", ["attention/{}/True", "attention/{}/False", "rotation/{}/True", "rotation/{}/False"]
)
def test_attention_and_its_gradients_are_right_within_a_rounding(outcomes, half, name):
    assert_close(outcomes[name.format(half)], half, ROUNDING[half])


def test_rms_norm_and_its_gradients_are_right_within_a_rounding(outcomes, half):
    assert_close(outcomes[f"rms_norm/{half}"], half, ROUNDING[half])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_fused_linear_and_its_gradients_are_right_within_a_rounding(
    outcomes, half, is_transposed
):
    assert_close(outcomes[f"fused_linear/{half}/{is_transposed}"], half, ROUNDING[half])


def test_a_linear_gradient_is_added_in_place_and_in_fp32(outcomes, half):
    assert_close(outcomes[f"linear_grad_add/{half}"], "float32", 1e-6)


def test_the_log_sum_exp_is_fp32_and_padded(outcomes):
    dtype, sums = outcomes["log_sums/float16/8"]
    assert (dtype, sums.shape) == ("float32", (1, 2, 128))
    np.testing.assert_allclose(sums[0, 0, :3], np.log([1, 2, 3]), atol=1e-6)


def test_flash_attention_refuses_what_a_gpu_does(outcomes):
    assert "multiple of 8" in outcomes.error("log_sums/float16/4")
    assert "flash_attn" in outcomes.error("log_sums/float32/8")


def assert_close(rows, wanted_dtype, bound):
    for dtype, actual, wanted in rows:
        assert dtype == wanted_dtype
        assert np.linalg.norm(actual - wanted) <= bound * np.linalg.norm(wanted)
