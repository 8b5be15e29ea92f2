"""A Qwen-style Llama: grouped-query attention, with biases on its projection."""

import functools
from dataclasses import replace
from typing import Any

from ampcheck.models.api import BuildOptions, Model
from ampcheck.models.llama import PLAN
from ampcheck.models.tasks import cross_entropy, token_batch
from ampcheck.models.transformer import (
    LEARNING_RATE,
    Block,
    RMSNorm,
    SwiGLU,
    language_model,
    rotary_attention,
)


def build(options: BuildOptions) -> Any:
    norm = functools.partial(RMSNorm, options)

    def block() -> Any:
        attention = rotary_attention(options, kv_heads=2, bias=True)
        return Block(norm, attention, SwiGLU(options), options.dropout)

    return language_model(options, norm, block)


# Unlike the Llama's, this plan splits the embedding too.
_PLAN = replace(PLAN, columns=["embed", *PLAN.columns])
model = Model("qwen", build, token_batch, cross_entropy, _PLAN, LEARNING_RATE)
