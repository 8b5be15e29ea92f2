import pytest
from numpy.testing import assert_allclose, assert_array_equal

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


def test_every_device_query_is_answered_or_blamed_on_the_emulation(ranks):
    assert ranks[0]["unanswered_queries"] == {}


@pytest.mark.parametrize("kind", ["flags", "device_checks"])
def test_nothing_that_paddles_source_asks_for_is_unanswered(ranks, kind):
    found, unanswered = ranks[0][f"unanswered_{kind}"]
    assert found > 5
    assert unanswered == []


def test_a_rank_has_a_device_id_versions_and_events(ranks):
    assert ranks[1]["versions_and_ids"] == {"id": 1, "cudnn": 8, "attention": 2, "takes_time": True}


@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
def test_every_level_of_group_sharding_trains_alike(ranks, level):
    losses = ranks[0]["group_sharded/os"]
    assert losses[2] < losses[1] < losses[0]
    assert_allclose(ranks[1][f"group_sharded/{level}"], losses, rtol=1e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_sync_batch_norm_equals_batch_norm_of_the_whole_batch(ranks, dtype, tolerance):
    for rank in ranks:
        (output_dtype, *results), (_, *expected) = rank[f"sync_batch_norm/{dtype}"]
        assert output_dtype == dtype
        for result, reference in zip(results, expected, strict=True):
            assert_allclose(result, reference, rtol=tolerance, atol=tolerance)
