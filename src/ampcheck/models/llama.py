"""A Llama: RMSNorm, rotary positions, SwiGLU and causal attention."""

import functools
from typing import Any

from ampcheck.models.api import BuildOptions, Model, Plan
from ampcheck.models.tasks import cross_entropy, token_batch
from ampcheck.models.transformer import (
    LEARNING_RATE,
    Block,
    RMSNorm,
    SwiGLU,
    language_model,
    rotary_attention,
)

PLAN = Plan(
    blocks="block*",
    columns=["*.attention.qkv", "*.mlp.gate", "*.mlp.up"],
    rows=["*.attention.out", "*.mlp.down"],
)


def build(options: BuildOptions) -> Any:
    norm = functools.partial(RMSNorm, options)

    def block() -> Any:
        return Block(norm, rotary_attention(options), SwiGLU(options), options.dropout)

    return language_model(options, norm, block)


model = Model("llama", build, token_batch, cross_entropy, PLAN, LEARNING_RATE)
