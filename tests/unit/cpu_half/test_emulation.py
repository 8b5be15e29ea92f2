import pytest
from numpy.testing import assert_array_equal

WAYS = "set_device set_device_by_place place place_by_name cuda pin_memory to layer"


@pytest.fixture(scope="module")
def ranks(probe):
    return probe("emulation", 2)


@pytest.mark.parametrize("way", WAYS.split())
def test_a_tensor_sent_to_a_gpu_stays_on_the_cpu(ranks, way):
    assert ranks[1][f"placing/{way}"] == [True, 1]


def test_each_rank_seems_to_have_a_card_with_bf16(ranks):
    assert ranks[1]["queries"] == {
        "cuda": [True, True],
        "halves": [True, True],
        "capability": [8, 8],
        "cards": 2,
        "device": "gpu:1",
        "uses_memory": True,
    }


def test_paddles_own_code_gets_the_truth_by_every_path(ranks):
    has_cuda, (device, _, version) = ranks[0]["asked_by_paddle"]
    assert (any(has_cuda), device, version) == (False, "cpu", "False")


def test_fleets_tensor_parallel_ranks_get_one_input(ranks):
    assert [rank["fleet_input"] for rank in ranks] == [5, 5]


def test_the_static_engine_finds_its_cluster(ranks):
    assert ranks[0]["cluster"] == 2


def test_seeding_works(ranks):
    assert_array_equal(*ranks[0]["seeding"])


def test_gpu_flags_are_kept_and_a_wrong_name_is_still_refused(ranks):
    assert list(ranks[0]["flags"].values()) == [1, 1, 0]
    assert "FLAGS_misspelt" in ranks[0].error("unknown_flag")


def test_the_cuda_random_state_is_the_cpus(ranks):
    assert_array_equal(*ranks[0]["random_state"])


@pytest.mark.parametrize("way", ["synchronize", "wait"])
def test_waiting_for_the_device_finishes_a_receive(ranks, way):
    assert [rank[f"receiving/{way}"] for rank in ranks] == [2, 1]


def test_data_parallel_averages_half_gradients(ranks, half):
    inputs, dtypes, gradients, weights = zip(
        *(rank[f"data_parallel/{half}"] for rank in ranks), strict=True
    )
    assert dtypes == (half, half)
    assert_array_equal(*weights)
    for gradient in gradients:
        assert_array_equal(gradient, (sum(inputs) / 2).T.repeat(2, 1))
