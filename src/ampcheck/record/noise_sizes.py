"""The relative size of one rounding, for noise. Apart from `noise`, which imports Paddle."""

NOISE = {"fp16": 2.0**-11, "bf16": 2.0**-8, "fp32": 2.0**-22}
"""fp32's is four roundings, since its sums round at every term and in any order."""
