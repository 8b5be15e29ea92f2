"""The ranks' pieces of a tensor become one whole tensor."""

import ml_dtypes
import numpy as np
import pytest

from ampcheck.record.halves import rounded
from ampcheck.record.layout import Layout
from ampcheck.record.placements import join_parts
from ampcheck.record.probes import Probes
from ampcheck.record.series import Segment, differing_rows
from ampcheck.record.trace import RankRecord, RankTrace, Setup, Trace
from ampcheck.running.diagnosis import first_diverging_layer

WHOLE = np.arange(48, dtype=np.float32).reshape(2, 4, 6) - 20
"""Two steps of a matrix."""


def segment(values, mesh=((0,), (1,)), placements=("R", "R"), steps=(0, 1), dtype="fp32"):
    return Segment(Layout.of(dtype, mesh, ["dp", "mp"], placements), list(steps), values)


def record(tensors, **seen):
    return RankRecord(Setup({}, 0.1), RankTrace(**seen), tensors)


def join(*by_rank):
    records = [record({"raw": {"w": segments}} if segments else {}) for segments in by_rank]
    return Trace.from_records(records).role("raw")["w"]


def test_shards_on_two_axes_are_joined_by_their_place_in_the_mesh():
    mesh = ((2, 3), (0, 1))
    top, bottom = (np.split(half, 2, axis=2) for half in np.split(WHOLE, 2, axis=1))
    series = join(*([segment(part, mesh, ("S0", "S1"))] for part in (*bottom, *top)))
    np.testing.assert_array_equal(series.values, WHOLE)
    assert (series.steps, series.disagreements) == ([0, 1], [])


def test_uneven_shards():
    parts = np.split(WHOLE, [3], axis=1)
    series = join(*([segment(part, placements=("S0", "R"))] for part in parts))
    np.testing.assert_array_equal(series.values, WHOLE)


@pytest.mark.parametrize(("kind", "factor", "size"), [("Psum", 2, 4), ("Pavg", 1, 2)])
def test_partial_values_are_reduced_and_their_sizes_kept(kind, factor, size):
    series = join(*([segment(WHOLE * k, placements=(kind, "R"))] for k in (3, -1)))
    np.testing.assert_array_equal(series.values, WHOLE * factor)
    np.testing.assert_array_equal(series.magnitudes, abs(WHOLE) * size)


@pytest.mark.parametrize(
    ("word", "whole"), [("S0", [1, 4, 3, 2]), ("Pmax", [3, 4]), ("Pmin", [1, 2]), ("Pprod", [3, 8])]
)
def test_parts_are_joined_as_their_placement_says(word, whole):
    assert join_parts([np.array([1, 4]), np.array([3, 2])], word).tolist() == whole


def test_replicas_that_differ_in_one_bit_are_noted_with_the_step_and_ranks():
    other = WHOLE.copy()
    other[1, 2, 3] = np.nextafter(other[1, 2, 3], np.float32(99))
    assert join([segment(WHOLE)], [segment(WHOLE)]).disagreements == []
    assert join([segment(WHOLE)], [segment(other)]).disagreements == [(1, (0, 1))]


def test_a_step_that_only_some_ranks_hold_is_a_disagreement():
    series = join([segment(WHOLE)], [segment(WHOLE[1:], steps=[1])])
    assert (series.steps, series.disagreements) == ([1], [(0, (0, 1))])
    np.testing.assert_array_equal(series.values, WHOLE[1:])
    assert [step for step, _ in join([segment(WHOLE)], []).disagreements] == [0, 1]


def test_a_tensor_may_change_its_layout_between_steps():
    first = segment(WHOLE[:1], steps=[0])
    halves = np.split(WHOLE[1:], 2, axis=1)
    series = join(*([segment(half, placements=("S0", "R"), steps=[1]), first] for half in halves))
    np.testing.assert_array_equal(series.values, WHOLE)
    assert [layout.over("dp") for layout in series.layouts] == ["R", "S0"]


def test_any_number_of_axes_keep_their_names():
    mesh = np.arange(8).reshape(2, 1, 2, 2)
    axes = ["pp", "single", "sep", "tp"]
    layout = Layout.of("fp32", mesh, axes, ["R", "S0", "S1", "S0"])
    pieces = [WHOLE[np.ix_([0, 1], *layout.region((4, 6), rank))] for rank in range(8)]
    series = join(*([Segment(layout, [0, 1], piece)] for piece in pieces))
    np.testing.assert_array_equal(series.values, WHOLE)
    assert [series.layouts[0].over(name) for name in axes] == ["R", "R", "S1", "S0"]
    assert layout.replicas(5) == [1, 5]


def test_a_rank_may_hold_several_segments_of_one_layout():
    parts = [segment(WHOLE[step : step + 1], steps=[step]) for step in (0, 1)]
    np.testing.assert_array_equal(join(parts, [segment(WHOLE)]).values, WHOLE)


def test_bfloat16_arrives_as_bits():
    bits = WHOLE.astype(ml_dtypes.bfloat16).view(np.uint16)
    np.testing.assert_array_equal(join([segment(bits, ((0,),), dtype="bf16")]).values, WHOLE)


def test_the_loss_comes_from_the_last_stage_and_an_overflow_from_any_rank():
    first = record({}, losses=[None, None], stepped=[True] * 2, overflowed=[False, True])
    last = record({}, losses=[2.0, None], stepped=[True] * 2, overflowed=[False, False])
    trace = Trace.from_records([first, last])
    np.testing.assert_array_equal(trace.losses, [2.0, np.nan])
    assert (trace.overflow_steps, trace.validation_loss) == ([1], None)


def test_rows_differ_by_value_or_shape_but_not_by_a_shared_nan():
    left, right = np.array([[np.nan], [np.nan], [1]]), np.array([[np.nan], [0], [1]])
    assert differing_rows(left, right) == [1]
    assert differing_rows(left, np.zeros((3, 2))) == [0, 1, 2]


@pytest.mark.parametrize(("dtype", "gap"), [("bf16", 2.0**-7), ("fp16", 2.0**-10)])
def test_ties_round_to_even_and_extremes_stay(dtype, gap):
    values = [1 + gap / 2, 1 + 3 * gap / 2, 3.4e38, np.nan]
    np.testing.assert_array_equal(rounded(values, dtype), [1, 1 + 2 * gap, np.inf, np.nan])


def watched(scale=1.0, output=(1, 1, 1), output_grad=(1, 1, 1)):
    """Three layers, with a factor on each one's output and on its gradient."""
    tensors = {
        role: {
            name: [segment(WHOLE[:1] * factor, ((0,),), steps=[0])]
            for name, factor in zip("abc", factors, strict=True)
        }
        for role, factors in {"output": output, "output_grad": output_grad}.items()
    }
    seen = {"stepped": [True], "scales": [scale], "probes": Probes(layer_order=list("abc"))}
    return Trace.from_records([record(tensors, **seen)])


@pytest.mark.parametrize(
    ("trace", "said"),
    [
        ({"output": (1, 2, 2), "output_grad": (2, 2, 2)}, "forward pass first diverges at b"),
        ({"output": (1, 1, np.nan)}, "forward pass first diverges at c"),
        ({"output_grad": (2, 2, 1)}, "backward pass first diverges at b"),
        ({"scale": 8, "output_grad": (8, 8, 8)}, "every layer's output and its gradient match"),
    ],
)
def test_the_first_layer_that_diverges_is_named(trace, said):
    assert said in first_diverging_layer(watched(**trace), watched(), 0.1)
