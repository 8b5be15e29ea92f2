import pickle

import numpy as np
import pytest

from ampcheck import codec
from ampcheck.cases.case import parse_case
from ampcheck.cases.orders import NoiseOrders, ReferenceOrders, ReplayOrders
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.record.probes import Probes


@pytest.mark.parametrize(
    "array",
    [
        np.array([np.nan, -0.0, np.inf], np.float16),
        np.arange(6, dtype=">u2").reshape(2, 3).T,
        np.zeros((0, 3)),
        np.array(True),
    ],
    ids=["special", "strided", "empty", "scalar"],
)
def test_an_array_keeps_its_bits_dtype_and_shape(array):
    (back,) = codec.decode(codec.encode({"nested": [array]}))["nested"]
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_plain_data_round_trips():
    value = {1: [None, True, 0.1, "中文", b"\xff"], "n": np.float32(0.5), "t": (1, 2)}
    assert codec.decode(codec.encode(value)) == {**value, "t": [1, 2]}


@pytest.mark.parametrize("value", [object(), np.array([None])], ids=["object", "boxed"])
def test_objects_are_refused(value):
    with pytest.raises(TypeError, match="cannot encode"):
        codec.encode(value)


@pytest.mark.parametrize(
    "data",
    [b"", codec.encode(np.ones(4))[:-1], codec.encode(1) * 2, pickle.dumps([1])],
    ids=["empty", "cut short", "trailing", "pickle"],
)
def test_damaged_data_is_a_value_error(data):
    with pytest.raises(ValueError):  # noqa: PT011
        codec.decode(data)


def test_ranks_get_the_order_that_was_sent():
    case = parse_case("mlp-dp2-pp2-fp16-O2-mastergrad-overflow-clip")
    spec = RunSpec(case, Recipe.of(case, seed=3), "file.py:model", clip_norm=0.5, patches=("a",))
    assert codec.convert(codec.decode(codec.encode(spec)), RunSpec) == spec


def test_orders_come_back_with_their_types_and_arrays():
    orders = ReplayOrders([3], {"w": np.ones((1, 2))}, noise=NoiseOrders("fp16", quantum={3: 0.5}))
    back = codec.convert(codec.decode(codec.encode(orders)), ReferenceOrders)
    assert (type(back), back.noise) == (ReplayOrders, orders.noise)
    np.testing.assert_array_equal(back.weights["w"], orders.weights["w"])


def test_a_value_of_the_wrong_type_is_named():
    with pytest.raises(ValueError, match=r"\$\.memory\.peak"):
        codec.convert({"memory": {"before": 1, "peak": "high", "after": 1}}, Probes)


def test_canonical_bytes_do_not_depend_on_order():
    assert codec.canonical({"a": {0, 8}, "b": 1}) == codec.canonical({"b": 1, "a": {8, 0}})
