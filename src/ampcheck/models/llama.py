"""A Llama: RMSNorm, rotary positions, SwiGLU and causal attention."""

from typing import Any

from ampcheck.models.api import BuildOptions, Model, Plan
from ampcheck.models.tasks import cross_entropy, token_batch
from ampcheck.models.transformer import (
    LEARNING_RATE,
    Attention,
    Block,
    RMSNorm,
    SwiGLU,
    language_model,
)

PLAN = Plan(
    blocks="block*",
    columns=["*.attention.qkv", "*.mlp.gate", "*.mlp.up"],
    rows=["*.attention.out", "*.mlp.down"],
)


def build(options: BuildOptions) -> Any:
    return language_model(
        options, RMSNorm, lambda: Block(RMSNorm, Attention(), SwiGLU(), options.dropout)
    )


model = Model("llama", build, token_batch, cross_entropy, PLAN, LEARNING_RATE)
