import numpy as np
import pytest
from numpy.testing import assert_array_equal

ROOT = 1
OPS = {"SUM": np.add, "AVG": np.add, "MAX": np.maximum, "MIN": np.minimum, "PROD": np.multiply}


@pytest.fixture(params=[(2,), (4,), (4, 2)], ids=["2-ranks", "4-ranks", "2-machines"])
def ranks(request, probe):
    return probe("collectives", *request.param)


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64", "int32", "int64"])
def dtype(request):
    return request.param


@pytest.fixture
def given(ranks, dtype):
    return [rank[f"given/{dtype}"][1] for rank in ranks]


@pytest.fixture
def ring(rounded, dtype):
    """NCCL's ring: the running result is rounded at each hop, and ends on rank `last`."""

    def reduce(parts, last, op=np.add):
        total, *others = parts[last + 1 :] + parts[: last + 1]
        for part in others:
            total = rounded(op(total, part), dtype)
        return total

    return reduce


@pytest.fixture
def all_reduced(ring):
    def reduce(parts, op=np.add):
        size = len(parts)
        return np.concatenate([np.split(ring(parts, r, op), size)[r] for r in range(size)])

    return reduce


def assert_each_rank_has(ranks, name, dtype, expected):
    for rank, wanted in zip(ranks, expected, strict=True):
        found_dtype, values = rank[f"{name}/{dtype}"]
        assert found_dtype == dtype
        assert_array_equal(values, wanted, strict=True)


@pytest.mark.parametrize("op", OPS)
def test_all_reduce(ranks, dtype, given, all_reduced, rounded, op):
    size, is_whole = len(ranks), dtype.startswith("int")
    if op == "AVG" and not is_whole:
        given = [rounded(part / size, dtype) for part in given]
    total = all_reduced(given, OPS[op])
    if op == "AVG" and is_whole:
        total = np.trunc(total / size).astype(dtype)
    assert_each_rank_has(ranks, f"all_reduce/{op}", dtype, [total] * size)


def test_four_ranks_round_at_each_hop(probe, rounded, half):
    ranks = probe("collectives", 4)
    once = rounded(sum(rank[f"given/{half}"][1] for rank in ranks), half)
    assert (ranks[0][f"all_reduce/SUM/{half}"][1] != once).any()


@pytest.mark.parametrize("name", ["on_calc_stream", "reshard/partial-whole"])
def test_other_ways_to_all_reduce(ranks, dtype, given, all_reduced, name):
    assert_each_rank_has(ranks, name, dtype, [all_reduced(given)] * len(ranks))


def test_reduce(ranks, dtype, given, ring):
    expected = [ring(given, ROOT) if rank == ROOT else part for rank, part in enumerate(given)]
    assert_each_rank_has(ranks, "reduce", dtype, expected)


@pytest.mark.parametrize("name", ["reduce_scatter", "reshard/partial-rows"])
def test_reduce_scatter(ranks, dtype, given, all_reduced, name):
    assert_each_rank_has(ranks, name, dtype, np.split(all_reduced(given), len(ranks)))


MOVES = {
    "broadcast": lambda given, rank: given[ROOT],
    "all_gather": lambda given, rank: np.concatenate(given),
    "gather": lambda given, rank: np.concatenate(given) if rank == ROOT else given[rank],
    "scatter": lambda given, rank: np.split(given[ROOT], len(given))[rank],
    "all_to_all": lambda given, rank: np.vstack([np.split(x, len(given))[rank] for x in given]),
    "uneven_all_to_all": lambda given, rank: np.vstack(
        [x[sum(range(rank)) :][:rank] for x in given]
    ),
    "send_first": lambda given, rank: given[rank - 1],
    "receive_first_in_a_batch": lambda given, rank: given[rank - 1],
    "send_in_parts": lambda given, rank: np.vstack(
        [np.split(given[part - 1], len(given))[part] for part in range(len(given))]
    ),
    "reshard/rows-whole": lambda given, rank: np.concatenate(given),
    "reshard/rows-columns": lambda given, rank: np.hsplit(np.vstack(given), len(given))[rank],
    "reshard/whole-columns": lambda given, rank: np.hsplit(given[rank], len(given))[rank],
}


@pytest.mark.parametrize("name", MOVES)
def test_data_moves_unchanged(ranks, dtype, given, name):
    expected = [MOVES[name](given, rank) for rank in range(len(ranks))]
    assert_each_rank_has(ranks, name, dtype, expected)


def test_reshard_to_the_next_stage(ranks, dtype, given):
    assert_each_rank_has(ranks[-1:], "reshard_to_next_stage", dtype, given[:1])
    assert ranks[0][f"reshard_to_next_stage/{dtype}"] == [dtype, False]


def test_the_send_of_a_reshard_waits_for_its_receive(ranks):
    assert ranks[0]["reshard_to_a_late_rank"]


def test_only_a_large_send_waits_for_its_receive(ranks):
    assert ranks[0]["send_to_a_late_rank/large"]
    assert not ranks[0]["send_to_a_late_rank/small"]
    assert [rank["large_ring"] for rank in ranks[1:]] == [[rank] for rank in range(len(ranks) - 1)]


@pytest.mark.parametrize("streams", ["compute", "shared", "own"])
def test_a_large_send_in_a_static_graph_holds_up_only_its_own_stream(ranks, streams):
    assert ranks[0][f"static_send_to_a_late_rank/large/{streams}"] == (streams != "own")
    assert not ranks[0][f"static_send_to_a_late_rank/small/{streams}"]


def test_small_sends_never_wait_and_keep_their_order(ranks):
    for sender, rank in enumerate(ranks[1:]):
        expected = [[100 * sender + number] * (number != 1) for number in range(34)]
        assert rank["many_and_large_sends"] == expected


def test_groups_do_not_get_each_others_messages(ranks):
    for number, rank in enumerate(ranks):
        assert rank["groups_with_the_same_ranks"] == [10 * (number ^ 1), 10 * (number ^ 1) + 1]


def test_two_groups_may_not_share_an_id(ranks):
    refused = ["must call new_group" in rank["groups_with_one_id"] for rank in ranks]
    assert any(refused) == (len(ranks) > 2)


def test_objects(ranks):
    assert ranks[0]["objects"] == ["x" * rank for rank in range(len(ranks))]


def test_a_waiting_rank_sleeps(ranks):
    assert ranks[1]["cpu_time_of_a_wait"] < 0.05


@pytest.mark.parametrize("about", ["size", "dtype", "call"])
def test_ranks_that_disagree_are_told_so(ranks, about):
    for rank in ranks:
        assert "The ranks disagree" in rank.error(f"disagreeing/{about}")


def test_a_receive_of_another_size_names_both_sizes(ranks):
    error = ranks[1].error("receive_of_another_size")
    assert "recv with 4 float32 values, and rank 0 in send or recv with 3" in error


def test_a_large_all_reduce(ranks, half):
    expected = sum(np.arange(150_001) % 16 + rank for rank in range(len(ranks)))
    for rank in ranks:
        assert_array_equal(rank[f"large_all_reduce/{half}"], expected)


def test_ranks_listen_on_loopback_only(ranks):
    assert {address for rank in ranks for address in rank["listening_addresses"]} == {"127.0.0.1"}


def test_a_new_group_opens_no_socket(ranks):
    before, after = ranks[1]["descriptors_around_new_groups"]
    assert after == before


def test_only_ranks_of_several_machines_talk_over_tcp(probe):
    to_the_store = probe("collectives", 4)[1]["tcp_connections"]
    assert to_the_store == 1
    assert probe("collectives", 4, 2)[1]["tcp_connections"] == to_the_store + 3


def test_threads_each_get_their_own_groups_messages(ranks):
    assert ranks[0]["threads_that_receive_at_once"] == [
        [10 * group + number for number in range(10)] for group in range(3)
    ]


def test_fleet_s_layers_can_copy_split_and_join_columns(ranks, dtype, given):
    own_columns = [np.split(whole, len(ranks), -1)[rank] for rank, whole in enumerate(given)]
    assert_each_rank_has(ranks, "fleet_op/identity", dtype, given)
    assert_each_rank_has(ranks, "fleet_op/split", dtype, own_columns)
    assert_each_rank_has(ranks, "fleet_op/concat", dtype, [np.hstack(given)] * len(ranks))
