"""A checkpoint holds all that training needs, and taking one changes nothing."""

import pytest


@pytest.mark.amp(
    cases=[
        "mlp-dp2-fp16-O2-dropout-overflow-resume",
        "mlp-fp16-O2-overflow-resume-setstate",
        "mlp-dp2-tp2-zero1-bf16-O2-resume",
        "mlp-pp2-fp16-O2-resume",
        "mlp-pp2-fp32-resume-setstate",
    ]
)
def test_a_run_that_was_saved_and_loaded_equals_the_unbroken_one(amp_case, amp_check):
    """Weights, master weights, moments, the scaler and the random state come back bit for bit."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-tp2-fp32-resume-resave",
        "mlp-dp2-bf16-O2-resume-onedict",
    ]
)
def test_saving_depends_on_nothing_but_the_state(amp_case, amp_check):
    """Neither on what the folder held before, nor on how the state dict is arranged."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-dp2-fp32-peek",
    ]
)
def test_reading_the_state_does_not_change_it(amp_case, amp_check):
    """Not even before the first step, when the optimizer has no state yet."""
    amp_check(amp_case)
