"""The fusions and overlaps of production runs are really on, and change only the rounding."""

import pytest


@pytest.mark.amp(
    cases=["qwen-tp2-fp16-O2-llmlists-flashattn-fusedrope-fusedffn-fusedrms"],
    nightly=["llama-tp2-bf16-O2-static-splitloss", "llama-dp2-tp2-fp32-static-splitloss"],
)
def test_fused_ops_equal_the_plain_ones(amp_case, amp_check):
    """Their SPMD rules keep rows and heads split, and the AMP lists give them the right dtypes."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=["mlp-dp2-zero1-bf16-O2-mastergrad-clip-accum-legacylinear-tensorfusion-zerooverlap"],
    nightly=[
        "mlp-dp2-zero1-bf16-O2-mastergrad-tensorfusion",
        "llama-dp2-tp2-sp-zero1-bf16-O2-mastergrad-tensorfusion",
        "llama-dp2-zero1-bf16-O2-mastergrad-excluded-tensorfusion-zerooverlap",
        "mlp-dp2-zero1-bf16-O2-mastergrad-static-tensorfusion-zerooverlap",
    ],
)
def test_flat_buffers_give_each_parameter_its_own_update(amp_case, amp_check):
    """Also when a buffer is reduced before the backward pass has ended."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=["mlp-dp2-bf16-O2-mastergrad-static-accum-gradadd"],
    nightly=[
        "mlp-tp2-bf16-O2-static-parallelize-recompute-refined",
        "mlp-tp2-bf16-O2-static-tpoverlap",
        "mlp-pp2-bf16-O2-static-zbh1",
        "mlp-pp2-fp16-O2-static-zbvpp",
        "mlp-pp4-bf16-O2-static-vpp-splitbackward",
        "llama-pp4-bf16-O2-static-vpp-splitbackward",
        "llama-pp2-bf16-O1-static-fthenb-tied-syncshared",
        "mlp-pp2-bf16-O2-static-1f1b-sendoverlap",
        "mlp-dp2-bf16-O2-static-cinn",
        "gpt-tp2-fp16-O2-static",
    ],
)
def test_a_pass_that_rewrites_the_program_keeps_its_result(amp_case, amp_check):
    """It may fuse ops, compute them again, or move them to other jobs and streams."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=["llama-cp2-fp16-O1-withlora"],
    nightly=[
        "longllama-cp2-bf16-O2-ring-flashattn",
        "llama-tp2-cp2-bf16-O2",
        "longllama-cp2-fp16-O2-nopromote-ring-flashattn",
        "llama-dp2-cp2-zero2-fp32",
        "moe-tp2-bf16-O2-alltoall",
        "moe-dp2-tp2-bf16-O2-alltoall",
    ],
)
def test_tokens_that_travel_between_ranks_get_their_gradients_back(amp_case, amp_check):
    """To the ranks with the other positions of their row, or to those with their experts."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=["mlp-dp2-zero1-bf16-O2-recompute-memory"],
    nightly=[
        "mlp-dp2-zero2-bf16-O2-legacylinear-memory",
        "mlp-dp2-zero3-bf16-O2-legacylinear-memory",
        "conv3d-dp2-zero1-bf16-O2-sgd-memory",
        "mlp-dp2-zero1-bf16-O2-static-recompute-memory",
    ],
)
def test_what_is_meant_to_save_bytes_does(amp_case, amp_check):
    """Each sharding stage holds less than the one before, and so does a block run twice."""
    amp_check(amp_case)
