"""A Llama: RMSNorm, rotary positions, SwiGLU and causal attention."""

from ampcheck.models.api import Model, Plan
from ampcheck.models.tasks import cross_entropy, token_batch
from ampcheck.models.transformer import LEARNING_RATE, language_model

PLAN = Plan(
    blocks="block*",
    columns=["*.attention.qkv", "*.mlp.gate", "*.mlp.up"],
    rows=["*.attention.out", "*.mlp.down"],
)
model = Model("llama", language_model, token_batch, cross_entropy, PLAN, LEARNING_RATE)
