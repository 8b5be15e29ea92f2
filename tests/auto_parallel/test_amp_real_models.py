"""Models and recipes as people write them train as they would in fp32."""

import pytest


@pytest.mark.amp(
    cases=["relunet-dp2-fp16-O1", "relunet-tp2-bf16-O2-sgd"],
    nightly=["relunet-dp2-tp2-fp16-O2-overflow", "relunet-dp2-fp16-O2-mastergrad-resume"],
)
def test_units_that_a_rounding_can_flip(amp_case, amp_check):
    """ReLU, max pooling and batch norm, under Momentum."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=["hardroute-dp2-fp16-O1"],
    nightly=["hardroute-tp2-bf16-O2", "hardroute-dp2-zero1-bf16-O1"],
)
def test_rows_that_a_rounding_can_send_to_another_expert(amp_case, amp_check):
    """Top-1 routing, where each expert sees only its own rows."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=["finetune-dp2-fp16-O2"],
    nightly=["finetune-tp2-bf16-O1", "finetune-pp2-bf16-O2", "finetune-dp2-zero1-bf16-O2-accum"],
)
def test_the_usual_recipe_for_an_encoder(amp_case, amp_check):
    """AdamW at 3e-4 with epsilon 1e-8 and a warm-up, on dict batches with masks."""
    amp_check(amp_case)
