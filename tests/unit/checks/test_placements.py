"""The checks of placements, lazy initialisation and the data loader."""

import numpy as np
import pytest

UP, BIAS = "block0.up.weight", "block1.down.bias"
STATE = ["weight", "master", "moment1", "moment2"]


@pytest.mark.parametrize("role", STATE)
def test_reports_a_tensor_that_tensor_parallelism_stops_splitting(split, role):
    split.relabel(role, UP, since=3, axes=())
    assert split.place(f"placements/{role}") == (3, UP)


def test_reports_a_weight_on_other_ranks(split):
    split.relabel("weight", BIAS, ranks=(0,), axes=())
    assert "is on ranks [0]" in split.finding("placements/weight").message


@pytest.mark.parametrize("role", STATE[1:])
def test_reports_optimizer_state_that_the_sharding_stage_left_whole(sharded, role):
    sharded.relabel(role, UP, axes=())
    assert sharded.finding(f"placements/{role}").parameter == UP


@pytest.mark.parametrize(("stage", "code"), [(0, "placements/moment1"), (3, "placements/weight")])
def test_the_wrong_sharding_stage_fails(sharded, stage, code):
    sharded.claim(zero=stage)
    assert code in sharded.codes()


def test_reports_stage_two_with_whole_gradients(sharded):
    for name in sharded.trace.role("raw"):
        sharded.relabel("raw", name, axes=())
    assert sharded.codes() == ["placements/gradient"]
    assert sharded.finding("placements/gradient").facts == {"axis": "dp", "wanted": "S"}


def test_reports_a_plan_that_splits_nothing(split):
    for spec in split.trace.setup.parameters.values():
        spec.tp_dim = None
    assert "splits no parameter" in split.finding("placements/nothing-sharded").message


def test_reports_a_pipeline_stage_without_parameters(split):
    split.claim(pp=2)
    assert split.finding("placements/nothing-sharded").ranks == (2, 3)


def test_reports_a_pattern_that_matches_no_layer(split):
    split.trace.setup.unmatched_patterns.append("*.upp")
    assert "'*.upp'" in split.finding("placements/unmatched").message


def test_reports_shards_in_the_wrong_order(split):
    values = split.values("weight", UP, 0)
    values[:] = np.roll(values, values.shape[1] // 2, axis=1)
    assert split.place("placements/initial-weight") == (0, UP)


def test_reports_a_weight_that_no_rank_holds(split):
    split.drop("weight", BIAS)
    assert split.place("placements/initial-weight") == (0, BIAS)


@pytest.mark.parametrize("factor", [0.25, 4, np.nan])
def test_reports_lazy_weights_of_another_spread(split, factor):
    split.values("drawn", UP, 0)[:] *= factor
    assert split.place("initialisation/spread") == (0, UP)


def test_reports_a_lazy_bias_that_is_not_its_constant(split):
    split.values("drawn", BIAS, 0)[:] += 0.1
    assert split.place("initialisation/spread") == (0, BIAS)


def test_reports_lazy_shards_that_drew_the_same_numbers(split):
    left, right = np.split(split.values("drawn", UP, 0), 2, axis=1)
    right[:] = left
    assert split.place("initialisation/repeated") == (0, UP)


def test_reports_data_parallel_ranks_that_read_the_same_rows(loaded):
    first, second = (rank.probes.loader for rank in loaded.ranks)
    second.read = first.read
    assert loaded.codes() == ["loader/not-a-partition"]


def test_reports_tensor_parallel_peers_that_read_different_rows(loaded):
    loaded.claim(dp=1, tp=2)
    assert loaded.finding("loader/peers-differ").ranks == (1,)
