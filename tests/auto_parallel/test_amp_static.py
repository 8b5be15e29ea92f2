"""A static graph trains as the fp32 baseline does, and as the same case does in dygraph mode."""

import pytest


@pytest.mark.amp(
    cases=[
        "mlp-pp2-fp16-O1-static-fthenb",
        "mlp-pp2-bf16-O2-static-1f1b",
        "mlp-pp2-bf16-O2-static-vpp",
    ],
    nightly=[
        "llama-pp2-bf16-O1-static-1f1b-tied",
        "mlp-pp4-fp16-O1-static-vpp-splitbackward",
        "mlp-dp2-pp2-zero1-bf16-O2-mastergrad-static-vpp-tensorfusion-zerooverlap",
    ],
)
def test_a_pipeline_program_equals_one_big_batch(amp_case, amp_check):
    """Paddle cuts the program into jobs, and runs four micro-batches through them."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-dp2-bf16-O2-static-accum",
        "mlp-pp2-bf16-O1-static-accum-ragged",
        "mlp-dp2-fp32-static-clip-accum",
        "mlp-tp2-bf16-O2-mastergrad-static-accum",
    ],
    nightly=["mlp-dp2-zero1-bf16-O2-static-accum-recompute-memory"],
)
def test_gradient_merge_equals_one_big_batch(amp_case, amp_check):
    """Micro-batches are summed in the master gradients' dtype, averaged, and only then bounded."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-dp2-tp2-fp16-O1-static",
        "llama-tp2-bf16-O2-static",
        "mlp-tp2-fp16-O1-static-overflow",
        "mlp-dp2-fp16-O1-static-clip",
        "mlp-dp2-zero1-fp16-O1-static",
    ]
)
def test_a_program_casts_and_scales_as_dygraph_mode_does(amp_case, amp_check):
    """Strategy.amp gives what auto_cast and GradScaler give."""
    amp_check(amp_case)
