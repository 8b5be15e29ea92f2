"""Fleet trains as auto-parallel does. The two share little code, so each is the other's twin."""

import pytest


@pytest.mark.amp(
    cases=["mlp-tp2-sp-fp16-O2-mastergrad-clip-overflow-fleet", "mlp-pp2-bf16-O2-1f1b-clip-fleet"],
    nightly=[
        "mlp-dp2-bf16-O2-mastergrad-accum-fleet",
        "mlp-dp2-tp2-bf16-O1-clip-fleet",
        "mlp-tp2-pp2-bf16-O1-1f1b-fleet",
        "llama-pp2-fp16-O1-1f1b-tied-fleet",
        "mlp-pp4-fp16-O1-vpp-fleet",
    ],
)
def test_hybrid_parallelism_gives_auto_parallels_results(amp_case, amp_check):
    """Through distributed_model, distributed_optimizer and distributed_scaler."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=["mlp-dp2-zero1-bf16-O2-mastergrad-fleet-splitparam", "mlp-dp2-zero3-fp16-O2-fleet"],
    nightly=[
        "mlp-dp2-zero1-fp16-O1-clip-overflow-fleet",
        "mlp-dp2-zero1-bf16-O1-fleet-splitparam",
        "mlp-dp2-zero1-fp16-O2-mastergrad-clip-overflow-fleet-splitparam",
        "mlp-dp2-zero2-bf16-O2-clip-fleet",
        "mlp-dp2-zero2-fp16-O2-excluded-fleet",
    ],
)
def test_fleets_sharding_gives_auto_parallels_results(amp_case, amp_check):
    """Each rank updates whole parameters or slices of a flat buffer, and shares the result."""
    amp_check(amp_case)
