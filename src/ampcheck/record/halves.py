"""The half dtypes in NumPy."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ampcheck.paddle_types import Array

LARGEST_FP16, SMALLEST_FP16 = 65504.0, 2.0**-24
_HALVES: dict[str, DTypeLike] = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def from_bfloat16_bits(bits: Array) -> Array:
    """Convert to fp32. Paddle gives bfloat16 values to NumPy as uint16."""
    return np.asarray(bits.view(ml_dtypes.bfloat16), np.float32)


def widened(values: Array) -> Array:
    """Convert a float tensor's `numpy()` to at least fp32."""
    if values.dtype == np.uint16:
        return from_bfloat16_bits(values)
    return values.astype(np.float32) if values.dtype == np.float16 else values


def rounded(values: ArrayLike, dtype: str) -> Array:
    """Round to fp32, and then to the nearest even "fp16" or "bf16". The result is fp32."""
    with np.errstate(over="ignore", invalid="ignore"):
        single = np.array(values, np.float32)
        return single.astype(_HALVES.get(dtype, np.float32)).astype(np.float32)
