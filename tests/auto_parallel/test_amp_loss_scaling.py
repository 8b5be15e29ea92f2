"""Loss scaling keeps fp16 gradients in range, and all ranks act on an overflow together."""

import pytest


@pytest.mark.amp(
    cases=[
        "llama-dp2-fp16-O2-mastergrad-clip-overflow",
        "mlp-dp2-zero2-fp16-O2-accum-overflow",
        "mlp-dp2-tp2-zero1-fp16-O2-overflow",
        "mlp-pp2-fp16-O1-overflow",
        "mlp-pp2-fp16-O1-1f1b-overflow",
        "mlp-dp2-zero3-fp16-O2-mastergrad-overflow",
    ]
)
def test_every_rank_skips_a_step_at_which_one_rank_sees_infinity(amp_case, amp_check):
    """The weights and the optimizer's state stay as they were, and all ranks lower the scale."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-dp2-tp2-fp16-O2-clip-excluded-overflow",
        "mlp-dp2-fp16-O1-groups-overflow",
        "mlp-fp16-O2-clip-excluded-overflow",
        "mlp-fp16-O2-groups-excluded-overflow-unscale",
    ]
)
def test_the_scaler_sees_every_gradient(amp_case, amp_check):
    """Whatever its dtype and its parameter group."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-pp2-fp16-O1-minimize",
        "mlp-dp2-zero2-fp16-O2-mastergrad-minimize",
        "mlp-dp2-fp16-O1-unscale",
    ]
)
def test_each_way_to_call_the_scaler_divides_by_the_scale_once(amp_case, amp_check):
    """Besides step and update, a loop may call minimize, or unscale_ before the step."""
    amp_check(amp_case)
