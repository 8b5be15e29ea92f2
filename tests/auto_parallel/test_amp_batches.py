"""However a batch is divided, each of its labels counts once."""

import pytest


@pytest.mark.amp(
    cases=[
        "mlp-dp2-pp2-fp32-loader-accum-ragged",
        "mlp-dp2-tp2-bf16-O1-lazy-loader",
        "mlp-dp4-zero2-fp32-loader",
    ]
)
def test_each_rank_is_fed_its_own_rows(amp_case, amp_check):
    """dist.shard_dataloader gives the inputs to the first stage and the labels to the last."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-dp2-zero2-bf16-O2-mastergrad-clip-accum",
        "mlp-dp2-zero3-bf16-O2-mastergrad-accum",
        "llama-dp2-zero2-bf16-O2-mastergrad-accum-ragged",
        "mlp-dp2-zero3-fp32-clip-accum",
    ]
)
def test_micro_batches_add_up_to_the_whole_batch(amp_case, amp_check):
    """Also when gradients are sharded, and when rows have unequal numbers of labels."""
    amp_check(amp_case)
