"""Each layout, in each precision, trains as one rank does in fp32."""

import pytest


@pytest.mark.amp(
    cases=[
        "llama-dp2-fp32",
        "llama-dp2-fp16-O1",
        "mlp-dp2-fp16-O2",
        "llama-dp2-fp16-O2-mastergrad",
        "mlp-dp2-bf16-O1",
        "mlp-dp2-bf16-O2",
        "llama-dp2-bf16-O2-mastergrad",
    ]
)
def test_data_parallel_ranks_average_their_gradients(amp_case, amp_check):
    """Each rank trains on its own rows, and all end every step with the same weights."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-tp2-fp32",
        "mlp-tp2-fp16-O1",
        "llama-tp2-fp16-O2",
        "mlp-tp2-fp16-O2-mastergrad",
        "mlp-tp2-bf16-O1",
        "llama-tp2-bf16-O2",
        "mlp-tp2-bf16-O2-mastergrad",
        "mlp-tp2-sp-fp32",
        "llama-tp2-sp-fp16-O1",
        "mlp-tp2-sp-fp16-O2",
        "mlp-tp2-sp-fp16-O2-mastergrad",
        "llama-tp2-sp-bf16-O1",
        "mlp-tp2-sp-bf16-O2",
        "mlp-tp2-sp-bf16-O2-mastergrad",
    ]
)
def test_tensor_parallel_ranks_compute_the_whole_layer(amp_case, amp_check):
    """Linear layers are cut by columns and by rows, with whole or with cut sequences between."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "llama-pp2-fp32",
        "mlp-pp2-fp16-O1",
        "mlp-pp2-fp16-O2",
        "llama-pp2-fp16-O2-mastergrad",
        "mlp-pp2-bf16-O1",
        "mlp-pp2-bf16-O2",
        "llama-pp2-bf16-O2-mastergrad",
    ]
)
def test_stages_hand_on_activations_and_gradients(amp_case, amp_check):
    """Each stage has a mesh of its own, and dist.reshard moves tensors between them."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-dp2-zero1-fp32",
        "mlp-dp2-zero1-fp16-O1",
        "llama-dp2-zero1-fp16-O2",
        "mlp-dp2-zero1-fp16-O2-mastergrad",
        "mlp-dp2-zero1-bf16-O1",
        "llama-dp2-zero1-bf16-O2",
        "mlp-dp2-zero1-bf16-O2-mastergrad",
        "mlp-dp2-zero2-fp32",
        "llama-dp2-zero2-fp16-O1",
        "mlp-dp2-zero2-fp16-O2",
        "mlp-dp2-zero2-fp16-O2-mastergrad",
        "llama-dp2-zero2-bf16-O1",
        "mlp-dp2-zero2-bf16-O2",
        "mlp-dp2-zero2-bf16-O2-mastergrad",
        "llama-dp2-zero3-fp32",
        "mlp-dp2-zero3-fp16-O1",
        "mlp-dp2-zero3-fp16-O2",
        "llama-dp2-zero3-fp16-O2-mastergrad",
        "mlp-dp2-zero3-bf16-O1",
        "mlp-dp2-zero3-bf16-O2",
        "llama-dp2-zero3-bf16-O2-mastergrad",
    ]
)
def test_sharding_cuts_the_state_and_changes_no_update(amp_case, amp_check):
    """Stage 1 cuts the optimizer's state, stage 2 the gradients too, and stage 3 the weights."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-dp2-tp2-fp32",
        "llama-dp2-tp2-fp16-O1",
        "mlp-dp2-tp2-fp16-O2",
        "mlp-dp2-tp2-fp16-O2-mastergrad",
        "mlp-dp2-tp2-bf16-O1",
        "llama-dp2-tp2-bf16-O2",
        "mlp-dp2-tp2-bf16-O2-mastergrad",
        "llama-dp2-pp2-fp32",
        "mlp-dp2-pp2-fp16-O1",
        "mlp-dp2-pp2-fp16-O2",
        "mlp-dp2-pp2-fp16-O2-mastergrad",
        "llama-dp2-pp2-bf16-O1",
        "mlp-dp2-pp2-bf16-O2",
        "mlp-dp2-pp2-bf16-O2-mastergrad",
        "mlp-tp2-pp2-fp32",
        "mlp-tp2-pp2-fp16-O1",
        "mlp-tp2-pp2-fp16-O2",
        "llama-tp2-pp2-fp16-O2-mastergrad",
        "mlp-tp2-pp2-bf16-O1",
        "mlp-tp2-pp2-bf16-O2",
        "mlp-tp2-pp2-bf16-O2-mastergrad",
        "mlp-dp2-tp2-pp2-fp32",
        "mlp-dp2-tp2-pp2-fp16-O1",
        "mlp-dp2-tp2-pp2-fp16-O2",
        "mlp-dp2-tp2-pp2-fp16-O2-mastergrad",
        "mlp-dp2-tp2-pp2-bf16-O1",
        "llama-dp2-tp2-pp2-bf16-O2",
        "mlp-dp2-tp2-pp2-bf16-O2-mastergrad",
    ]
)
def test_axes_combine(amp_case, amp_check):
    """Two and three kinds of parallelism at once."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "resnext-dp2-bf16-O1-ref64",
        "conv3d-dp2-zero3-fp32",
        "resnext-dp2-zero2-fp32",
    ]
)
def test_convolutions_train_like_linear_layers(amp_case, amp_check):
    """Their filters can be sharded, and the errors hold against float64 too."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "moe-tp2-fp16-O1-submesh",
        "moe-tp2-bf16-O1-submesh",
    ]
)
def test_experts_may_live_on_part_of_a_mesh(amp_case, amp_check):
    """Each group of experts is whole on some ranks and absent on the others."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-dp2-tp2-fp16-O2-mastergrad-legacylinear",
        "mlp-dp2-zero2-bf16-O2-mastergrad-legacylinear",
    ]
)
def test_the_gradient_of_a_bias_is_reduced_like_any_other(amp_case, amp_check):
    """With a matmul and an add in place of one Linear op, each rank holds a part of it."""
    amp_check(amp_case)


@pytest.mark.amp(
    cases=[
        "mlp-tp2-fp32-shardlayer-lazy",
    ]
)
def test_weights_can_be_drawn_after_they_are_placed(amp_case, amp_check):
    """Under LazyGuard each rank draws only its own part."""
    amp_check(amp_case)
