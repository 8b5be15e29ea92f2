"""A Qwen-style Llama: grouped-query attention, with biases on its projection."""

from dataclasses import replace
from typing import Any

from ampcheck.models.api import BuildOptions, Model
from ampcheck.models.llama import PLAN
from ampcheck.models.tasks import cross_entropy, token_batch
from ampcheck.models.transformer import (
    LEARNING_RATE,
    Attention,
    Block,
    RMSNorm,
    SwiGLU,
    language_model,
)


def build(options: BuildOptions) -> Any:
    def block() -> Any:
        return Block(RMSNorm, Attention(kv_heads=2, bias=True), SwiGLU(), options.dropout)

    return language_model(options, RMSNorm, block)


# Unlike the Llama's, this plan splits the embedding too.
_PLAN = replace(PLAN, columns=["embed", *PLAN.columns])
model = Model("qwen", build, token_batch, cross_entropy, _PLAN, LEARNING_RATE)
