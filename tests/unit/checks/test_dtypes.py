import copy

import pytest

from ampcheck.record.halves import rounded

UP = "block0.up.weight"


@pytest.mark.parametrize(
    ("fixture", "role", "dtype"),
    [
        ("split", "weight", "fp32"),
        ("scaled", "weight", "fp16"),
        ("split", "master", "bf16"),
        ("split", "moment1", "bf16"),
        ("split", "moment2", "bf16"),
        ("split", "raw", "fp32"),
        ("sharded", "raw", "bf16"),
        ("sharded", "gradient", "bf16"),
    ],
)
def test_reports_a_tensor_that_changes_its_dtype_midway(exhibit, fixture, role, dtype):
    changed = exhibit(fixture)
    changed.relabel(role, UP, since=9, dtype=dtype)
    finding = changed.finding(f"dtypes/{role}")
    assert (finding.step, finding.parameter) == (9, UP)
    assert f"is {dtype}" in finding.message


def test_reports_a_half_weight_without_a_master(split):
    split.drop("master", UP)
    assert "no master weight" in split.finding("dtypes/master").message


def test_reports_a_master_weight_at_o1(scaled):
    scaled.trace.tensors["master"] = {UP: copy.deepcopy(scaled.trace.role("weight")[UP])}
    assert scaled.finding("dtypes/master").parameter == UP


def test_reports_an_excluded_layer_that_was_cast(split):
    split.trace.setup.parameters[UP].keeps_fp32 = True
    assert split.place("dtypes/weight") == (0, UP)


@pytest.mark.parametrize(
    ("fixture", "kind", "dtype"),
    [
        ("split", "matmul", "fp32"),
        ("split", "matmul", "fp16"),
        ("loaded", "matmul", "bf16"),
        ("scaled", "softmax", "fp16"),
        ("recomputed", "softmax", "fp32"),
        ("recomputed", "activation", "fp16"),
    ],
)
def test_reports_one_layer_that_computes_in_another_dtype(exhibit, fixture, kind, dtype):
    changed = exhibit(fixture)
    changed.ranks[-1].computed.append((19, kind, "block1.some", dtype))
    assert changed.place(f"dtypes/{kind}") == (19, "block1.some")


def test_a_run_without_a_matmul_is_inconclusive(split):
    for rank in split.ranks:
        rank.computed.clear()
    assert split.codes() == ["dtypes/no-matmul"]


def test_reports_a_master_gradient_that_crossed_the_ranks_in_half(sharded):
    values = sharded.trace.role("raw")[UP].values
    values[:] = rounded(values, "bf16")
    for rank in sharded.ranks:  # as if each had computed only its own rows
        rank.probes.whole_batch = [n for n in rank.probes.whole_batch if n != "block0.up"]
    assert sharded.finding("dtypes/reduced-in-half").parameter == UP


def test_an_optimizer_may_keep_a_counter_in_whole_numbers(split):
    split.relabel("moment2", UP, dtype="paddle.int64")
    assert not any(code.startswith("dtypes/") for code in split.codes())
