"""The half dtypes in NumPy."""

import numpy as np
from numpy.typing import ArrayLike

from ampcheck.paddle_types import Array

LARGEST_FP16, SMALLEST_FP16 = 65504.0, 2.0**-24


def from_bfloat16_bits(bits: Array) -> Array:
    """Convert to fp32. Paddle gives bfloat16 values to NumPy as uint16."""
    wide = np.array(bits, np.uint32)  # ml_dtypes would take most of a second to import
    wide <<= 16
    return wide.view(np.float32)


def widened(values: Array) -> Array:
    """Convert a float tensor's `numpy()` to at least fp32."""
    if values.dtype == np.uint16:
        return from_bfloat16_bits(values)
    return values.astype(np.float32) if values.dtype == np.float16 else values


def rounded(values: ArrayLike, dtype: str) -> Array:
    """Round to fp32, and then to the nearest even "fp16" or "bf16". The result is fp32."""
    with np.errstate(over="ignore", invalid="ignore"):
        single = np.array(values, np.float32)
        if dtype != "bf16":
            return single.astype(np.float16).astype(np.float32) if dtype == "fp16" else single
        is_nan, bits = np.isnan(single), single.view(np.uint32)
        bits += (bits >> 16) & 1
        bits += 0x7FFF
        bits &= 0xFFFF0000
        np.copyto(single, np.nan, where=is_nan)
        return single
