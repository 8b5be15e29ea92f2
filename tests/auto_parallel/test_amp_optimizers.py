"""The optimizer clips and updates as it would with whole fp32 tensors."""

import pytest


@pytest.mark.amp(
    cases=[
        "mlp-dp2-pp2-bf16-O2-clip-excluded",
        "mlp-tp2-pp2-fp16-O1-sgd-clip",
        "mlp-dp2-tp2-zero1-bf16-O2-clip",
        "mlp-pp4-bf16-O1-clip",
        "mlp-pp2-bf16-O1-static-clip",
        "mlp-dp2-zero2-fp16-O2-mastergrad-clip",
        "mlp-dp2-zero3-bf16-O2-mastergrad-clip",
    ]
)
def test_the_global_norm_counts_each_element_once(amp_case, amp_check):
    """Across shards, replicas, stages and dtypes."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-tp2-fp16-O2-clip-biggrad",
        "mlp-tp2-bf16-O2-clip-biggrad",
    ]
)
def test_a_large_norm_is_computed_in_full_precision(amp_case, amp_check):
    """Its square is beyond the range of float16."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-bf16-O2-sgd-tinylr-groups",
    ]
)
def test_master_weights_keep_steps_that_half_weights_would_lose(amp_case, amp_check):
    """Each parameter group moves at its own rate."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-dp2-tp2-zero1-bf16-O1-sgd",
        "mlp-dp2-zero2-fp16-O1-sgd",
        "mlp-dp2-bf16-O2-mastergrad-sgd",
    ]
)
def test_plain_gradient_descent_gets_whole_gradients(amp_case, amp_check):
    """It has no moments, so a gradient of the wrong size shows at once in the weights."""
    amp_check(amp_case)
