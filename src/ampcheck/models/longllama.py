"""A Llama for ring attention, which needs a multiple of 256 positions on each rank.

It has no rotary positions, since ring attention reorders the positions among the ranks.
"""

import functools
from typing import Any

from ampcheck.models.api import BuildOptions, Model
from ampcheck.models.llama import PLAN
from ampcheck.models.tasks import cross_entropy, token_batch
from ampcheck.models.transformer import (
    LEARNING_RATE,
    Block,
    HeadwiseAttention,
    RMSNorm,
    SwiGLU,
    language_model,
)

ROWS, LENGTH, HEADS = 2, 512, 2


def build(options: BuildOptions) -> Any:
    norm = functools.partial(RMSNorm, options)

    def block() -> Any:
        attention = HeadwiseAttention(options, HEADS, rotary=False, heads=HEADS, length=LENGTH)
        return Block(norm, attention, SwiGLU(options), options.dropout)

    return language_model(options, norm, block)


_batch = functools.partial(token_batch, rows=ROWS, length=LENGTH)
model = Model("longllama", build, _batch, cross_entropy, PLAN, LEARNING_RATE)
