"""A pipeline schedule changes when each micro-batch runs, and not the result."""

import pytest


@pytest.mark.amp(
    cases=[
        "gpt-pp2-fp16-O1-1f1b-clip",
        "gpt-pp2-bf16-O2-vpp-clip",
        "gpt-pp2-fp32-fthenb-clip",
        "gpt-pp2-fp32-1f1b",
        "gpt-dp2-pp2-fp16-O2-mastergrad-1f1b",
        "gpt-pp2-bf16-O2",
        "gpt-dp2-pp2-zero2-bf16-O2-mastergrad-1f1b",
        "gpt-tp2-pp2-sp-fp32-1f1b",
    ],
    nightly=["qwen-tp2-pp2-bf16-O2-fthenb-tied"],
)
def test_a_shared_embedding_stays_one_weight(amp_case, amp_check):
    """The first and the last stage both use it. Its gradients are summed once, and count once."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-pp4-fp32-1f1b-clip",
        "mlp-pp2-fp32-1f1b-clip",
        "mlp-dp2-pp2-fp32-vpp-clip",
    ]
)
def test_micro_batches_in_any_order_equal_one_big_batch(amp_case, amp_check):
    """The global norm covers every stage, and every chunk of a stage."""
    amp_check(amp_case)
