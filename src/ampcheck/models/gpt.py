"""A GPT: learned positions, LayerNorm, biases, GELU, dropout and tied embeddings."""

from paddle import nn

from ampcheck.models.api import BuildOptions, Model, Plan
from ampcheck.models.tasks import SEQUENCE, WIDTH, cross_entropy, token_batch
from ampcheck.models.transformer import Attention, Block, Logits
from ampcheck.paddle_types import Layer, Tensor


class Positions(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        small = nn.initializer.XavierNormal(gain=0.2)
        self.weight = self.create_parameter([SEQUENCE, WIDTH], default_initializer=small)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight


def _norm() -> Layer:
    return nn.LayerNorm(WIDTH)


def _block(options: BuildOptions) -> Layer:
    mlp = nn.Sequential(
        ("up", nn.Linear(WIDTH, 2 * WIDTH)),
        ("activation", nn.GELU()),
        ("down", nn.Linear(2 * WIDTH, WIDTH)),
    )
    return Block(_norm, Attention(options, bias=True, rotary=False), mlp, options.dropout)


def build(options: BuildOptions) -> Layer:
    embed = nn.Embedding(options.vocab_size, WIDTH)
    return nn.Sequential(
        ("embed", embed),
        ("positions", Positions()),
        *[(f"block{i}", _block(options)) for i in range(options.depth)],
        ("norm", _norm()),
        ("head", Logits(options.vocab_size, embed.weight)),
    )


PLAN = Plan(
    blocks="block*", columns=["*.attention.qkv", "*.mlp.up"], rows=["*.attention.out", "*.mlp.down"]
)
model = Model("gpt", build, token_batch, cross_entropy, PLAN, learning_rate=0.015)
