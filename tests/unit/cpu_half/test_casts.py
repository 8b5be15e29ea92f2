import ml_dtypes
import numpy as np
import pytest

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.fixture(scope="module")
def casts(probe):
    return probe("casts")[0]


def assert_is_cast_of(actual, source, dtype):
    """Bit for bit, except that any NaN may stand for another."""
    with np.errstate(all="ignore"):
        expected = source.astype(np.float32).astype(TYPES.get(dtype, dtype))
        actual = actual.view(expected.dtype)
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), is_nan)
    bits = f"uint{8 * expected.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@pytest.mark.parametrize(
    ("dtype", "run"),
    [("float32", "short"), *((dtype, "whole") for dtype in [*TYPES, "float32", "float64"])],
)
def test_every_bit_pattern_converts_exactly(casts, half, dtype, run):
    source = np.arange(1 << 16, dtype=np.uint16).view(TYPES[half])
    assert_is_cast_of(casts[f"every_pattern/{half}/{dtype}/{run}"], source, dtype)


@pytest.mark.parametrize("run", ["whole", "short"])
def test_fp32_rounds_to_nearest_even_at_every_boundary(casts, half, run):
    values, bits = casts[f"around_every_boundary/{half}/{run}"]
    assert len(values) > 50_000
    assert_is_cast_of(bits, values, half)


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64"])
def test_other_dtypes_round_too(casts, rounded, half, dtype):
    values, result = casts[f"from_other/{dtype}/{half}"]
    np.testing.assert_array_equal(result, rounded(values, half))


def test_strided_and_in_place_casts(casts, rounded, half):
    values, strided, in_place = casts[f"in_place_and_strided/{half}"]
    np.testing.assert_array_equal(strided, rounded(values, half))
    np.testing.assert_array_equal(in_place, rounded(values, half))
