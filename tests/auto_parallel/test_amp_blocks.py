"""Wrapping part of a model in recompute, or in another auto_cast, changes no result."""

import pytest


@pytest.mark.amp(
    cases=[
        "gpt-tp2-fp16-O2-dropout-recompute",
        "mlp-dp2-fp16-O2-mastergrad-accum-dropout-recompute",
        "mlp-tp2-bf16-O2-mastergrad-recompute",
        "mlp-pp2-fp32-recompute-nonreentrant",
        "llama-dp2-bf16-O2-recompute-nopromote",
    ],
    nightly=["moe-dp2-zero3-bf16-O1-dropout-recompute"],
)
def test_a_second_forward_pass_gives_the_same_bits(amp_case, amp_check):
    """A block that is computed again has the same casts and the same dropout masks."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-dp2-fp16-O1-nested",
        "mlp-dp2-bf16-O2-nested",
    ]
)
def test_an_inner_auto_cast_leaves_no_trace(amp_case, amp_check):
    """After it ends, the outer one and the scaler work as before."""
    amp_check(amp_case)
