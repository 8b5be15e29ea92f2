"""A Llama for ring attention, which needs a multiple of 256 positions on each rank.

It has no rotary positions, since ring attention reorders the positions among the ranks.
"""

import functools

from ampcheck.models.api import Model
from ampcheck.models.llama import PLAN
from ampcheck.models.tasks import cross_entropy, token_batch
from ampcheck.models.transformer import (
    LEARNING_RATE,
    HeadwiseAttention,
    language_model,
)

ROWS, LENGTH, HEADS = 2, 512, 2

_attention = functools.partial(
    HeadwiseAttention, kv_heads=HEADS, rotary=False, heads=HEADS, length=LENGTH
)
build = functools.partial(language_model, attention=_attention)
_batch = functools.partial(token_batch, rows=ROWS, length=LENGTH)
model = Model("longllama", build, _batch, cross_entropy, PLAN, LEARNING_RATE)
