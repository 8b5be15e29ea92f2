"""A jitter changes the bits, and never the mathematics."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ampcheck.errors import UsageError
from ampcheck.launch import open_launcher

SUMS = """
    matmul linear sum mean add softmax conv conv_grouped conv_nhwc conv_transpose embedding
    index_select index_add cross_entropy layer_norm batch_norm batch_norm_frozen group_norm
    instance_norm rms_norm fused_linear flash
""".split()  # noqa: SIM905
ALWAYS_ATOMIC = """
    gather gather_nd row_picks take_along_axis put_along_axis scatter scatter_nd_add
""".split()  # noqa: SIM905
RANKS = 4


@pytest.fixture(scope="module")
def plain(probe):
    return probe("jitter", RANKS)


@pytest.fixture(scope="module")
def jittered(probe):
    with open_launcher("auto", "fork", jitter=1) as launcher:
        return probe("jitter", RANKS, launcher=launcher)


@pytest.mark.parametrize("name", [*(f"both_ways/{op}" for op in SUMS), "all_reduce"])
def test_sums_get_another_order_that_all_ranks_share(plain, jittered, name):
    assert (jittered[0][name] != plain[0][name]).any()
    bound = 2e-3 if "flash" in name else 1e-5  # flash attention has no fp32 kernel
    assert_allclose(jittered[0][name], plain[0][name], rtol=bound, atol=max(bound, 1e-4))
    assert_array_equal(jittered[0][name], jittered[1][name])


@pytest.mark.parametrize("name", [*(f"both_ways/{op}" for op in ALWAYS_ATOMIC), "static_gather"])
def test_atomics_that_no_flag_turns_off_differ_between_ranks(plain, jittered, name):
    assert (jittered[0][name] != jittered[1][name]).any()
    assert_allclose(jittered[0][name], plain[0][name], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("op", ["matmul", "conv", "embedding", "index_select", "gather", "flash"])
def test_atomics_differ_between_calls_unless_the_flags_forbid_it(plain, jittered, op):
    assert plain[0][f"repeats/{op}/0"]
    assert jittered[0][f"repeats/{op}/1"] == (op != "gather")
    assert jittered[0][f"repeats/{op}/0"] == (op == "matmul")


def test_the_generator_has_another_stream_for_the_same_seed(plain, jittered):
    seed, numbers = jittered[0]["random_numbers"]
    assert seed == 5
    assert numbers != plain[0]["random_numbers"][1]
    assert numbers == jittered[1]["random_numbers"][1]


def test_the_allocator_rounds_up_and_a_linear_takes_a_workspace(plain, jittered):
    (plain_size, plain_peak), (size, peak) = plain[0]["memory"], jittered[0]["memory"]
    assert plain_size < size == 256
    assert plain_peak < 1 << 20 <= peak


def test_gpus_take_no_jitter():
    with pytest.raises(UsageError, match="only CPU ranks"):
        open_launcher("gpu", jitter=1)
