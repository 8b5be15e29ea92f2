"""A Qwen-style Llama: grouped-query attention, with biases on its projection."""

import functools
from dataclasses import replace

from ampcheck.models.api import Model
from ampcheck.models.llama import PLAN
from ampcheck.models.tasks import cross_entropy, token_batch
from ampcheck.models.transformer import (
    LEARNING_RATE,
    language_model,
    rotary_attention,
)

_attention = functools.partial(rotary_attention, kv_heads=2, bias=True)
build = functools.partial(language_model, attention=_attention)
# Unlike the Llama's, this plan splits the embedding too.
_PLAN = replace(PLAN, columns=["embed", *PLAN.columns])
model = Model("qwen", build, token_batch, cross_entropy, _PLAN, LEARNING_RATE)
