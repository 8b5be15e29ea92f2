"""Rounding to the half dtypes in plain NumPy, which has no bfloat16."""

from typing import Any

import numpy as np


def from_bfloat16_bits(bits: Any) -> Any:
    """Paddle hands bfloat16 to NumPy as uint16."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


def rounded(values: Any, dtype: str) -> Any:
    """`values` after rounding to fp32 and then, to nearest-even, to "fp16" or "bf16"."""
    with np.errstate(over="ignore"):
        single = np.array(values, np.float32)
        if dtype == "fp16":
            return single.astype(np.float16).astype(np.float32)
    if dtype != "bf16":
        return single
    bits = single.view(np.uint32)
    nearest = from_bfloat16_bits((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return np.where(np.isnan(single), single, nearest)
