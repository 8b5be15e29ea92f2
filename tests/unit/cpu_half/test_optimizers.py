import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ampcheck.paddle_versions import sgd_takes_fp32_gradient

RATE = 1e-2


def adam(weight, gradients, decay=0.0):
    first = second = 0
    for step, gradient in enumerate(gradients, 1):
        first = 0.9 * first + 0.1 * gradient
        second = 0.999 * second + 0.001 * gradient**2
        denominator = np.sqrt(second) / np.sqrt(1 - 0.999**step) + 1e-8
        weight = weight * (1 - RATE * decay) - RATE / (1 - 0.9**step) * first / denominator
    return weight


def momentum(weight, gradients, keep=0.9, rate=RATE):
    velocity = 0
    for gradient in gradients:
        velocity = keep * velocity + gradient
        weight = weight - rate * velocity
    return weight


GPU_FORMULAS = {
    "Adam": adam,
    "MergedAdam": adam,
    "AdamW": lambda weight, gradients: adam(weight, gradients, decay=0.1),
    "Momentum": momentum,
    "MergedMomentum": momentum,
}
OTHERS = ["Adadelta", "Adagrad", "Adamax", "Lamb", "NAdam", "RAdam", "RMSProp"]
# On a GPU too, these take their learning rate in the parameter's dtype.
WITH_HALF_RATE = ["SGD", "ASGD", "Rprop"]
WITHOUT_BF16 = ["Momentum", "MergedMomentum", *(name for name in OTHERS if name != "Lamb")]


def with_halves(names):
    """Parametrize over the optimizers and the half dtypes that CUDA has their kernel for."""
    pairs = [(name, "float16") for name in names]
    pairs += [(name, "bfloat16") for name in names if name not in WITHOUT_BF16]
    return pytest.mark.parametrize(("name", "half"), pairs)


@pytest.fixture(scope="module")
def outcomes(probe):
    return probe("optimizers")[0]


@pytest.mark.parametrize("name", WITHOUT_BF16)
def test_an_optimizer_without_a_bf16_kernel_on_cuda_raises(outcomes, name):
    op = name.lower().replace("merged", "merged_")
    assert f"`{op}` has no bfloat16 kernel on CUDA" in outcomes.error(f"steps/{name}/bfloat16")


@with_halves(GPU_FORMULAS)
def test_the_master_weight_follows_the_gpu_formula(outcomes, name, half):
    run = outcomes[f"steps/{name}/{half}"]
    expected = GPU_FORMULAS[name](run["start"].astype(float), np.array(run["gradients"], float))
    assert_allclose(run["master"], expected, rtol=0, atol=1e-6)


def test_sgd_steps_the_master_weight_with_a_rounded_rate(outcomes, rounded, half):
    run = outcomes[f"steps/SGD/{half}"]
    start, gradients = run["start"].astype(float), np.array(run["gradients"], float)
    expected = momentum(start, gradients, keep=0, rate=rounded(RATE, half))
    assert_allclose(run["master"], expected, rtol=0, atol=1e-6)


@with_halves([*GPU_FORMULAS, *OTHERS, *WITH_HALF_RATE])
def test_the_master_weight_moves_as_in_fp32_and_is_rounded_into_the_parameter(
    outcomes, rounded, name, half
):
    run = outcomes[f"steps/{name}/{half}"]
    assert abs(run["master"] - run["start"]).max() > 1e-3
    assert_allclose(
        run["master"], run["fp32"], rtol=0, atol=5e-4 if name in WITH_HALF_RATE else 1e-6
    )
    assert run["dtype"] == half
    assert_array_equal(run["weight"], rounded(run["master"], half))


@with_halves(["Adam", "AdamW", "Momentum", *OTHERS, *WITH_HALF_RATE])
def test_only_optimizers_whose_cuda_kernel_takes_an_fp32_gradient_do(outcomes, name, half):
    takes_it = name in GPU_FORMULAS or (
        name == "SGD" and sgd_takes_fp32_gradient(outcomes["version"])
    )
    if takes_it:
        assert (outcomes[f"fp32_gradient/{name}/{half}"] < 0).all()
    else:
        refusal = f"trying to retrieve ({half}) does not match the type of data (float32)"
        assert refusal in outcomes.error(f"fp32_gradient/{name}/{half}")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_momentum_rescales_the_gradient_and_keeps_a_half_velocity_in_half(outcomes, dtype):
    weight, velocity, velocity_dtype = outcomes[f"momentum_without_master/{dtype}"]
    # The velocity is 1.5 + 0.5 * 1, and then 0.5 * 2 + 1.5 + 0.5 * 0.5.
    assert (set(weight), set(velocity), velocity_dtype) == ({-0.1875}, {2.75}, dtype)


def test_sgd_takes_an_fp32_gradient_after_3_3():
    versions = ["3.2.0", "3.3.1", "3.4.0", "3.30.0", "0.0.0"]
    assert list(filter(sgd_takes_fp32_gradient, versions)) == versions[2:]


@pytest.mark.parametrize("mode", ["skipping", "skipping_static"])
def test_a_skipped_step_touches_nothing(outcomes, rounded, half, mode):
    weight, master, moment = outcomes[f"{mode}/{half}/True"]
    assert (set(weight), set(master), set(moment)) == ({1}, {5}, {0})
    weight, master, moment = outcomes[f"{mode}/{half}/False"]
    assert_allclose(master, 5 - RATE, atol=1e-6)
    assert_array_equal(weight, rounded(master, half))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    "case", ["finite", "overflow_in_first", "nan_in_last", "overflow_by_unscaling"]
)
def test_unscaling_covers_every_tensor_and_tests_the_rounded_result(outcomes, rounded, case, dtype):
    before, scale, after, found = outcomes[f"unscale/{case}/{dtype}"]
    expected = [rounded(values * np.float32(1 / scale), dtype) for values in before]
    for values, wanted in zip(after, expected, strict=True):
        assert_array_equal(values, wanted)
    assert found == any(not np.isfinite(values).all() for values in expected)


def test_updating_the_scale_zeroes_gradients_only_after_an_overflow(outcomes, half):
    assert outcomes[f"update_scale/{half}/False"] == [[1, 2], 16]
    assert outcomes[f"update_scale/{half}/True"] == [[0, 0], 4]


@pytest.mark.parametrize("is_lazy", [False, True])
def test_adam_on_a_sparse_gradient_follows_the_dense_formula(outcomes, is_lazy):
    start, weight = outcomes[f"sparse_adam/{is_lazy}"]
    by_row = [[1, 1], [2] if is_lazy else [2, 0], []]
    assert_allclose(weight, [*map(adam, start, by_row)], atol=1e-6)


def test_lr_ratio_scales_both_the_step_and_the_decay(probe):
    rate = 0.5 * 0.25
    assert probe("optimizers")[0]["lr_ratio"] == pytest.approx(1 - rate * 0.5 - rate, abs=1e-6)
