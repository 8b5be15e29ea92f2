"""A residual MLP with biases, which classifies each position of a sequence."""

from paddle import nn

from ampcheck.models.api import BuildOptions, Model, Plan
from ampcheck.models.tasks import CLASSES, ROWS, SEQUENCE, WIDTH, cross_entropy, pattern_batch
from ampcheck.paddle_types import Layer, Tensor


class ResidualBlock(nn.Layer):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.up, self.activation = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU()
        self.down, self.dropout = nn.Linear(2 * WIDTH, WIDTH), nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.dropout(self.down(self.activation(self.up(x))))


def build(options: BuildOptions) -> Layer:
    return nn.Sequential(
        ("embed", nn.Linear(WIDTH, WIDTH, bias_attr=False)),
        *[(f"block{i}", ResidualBlock(options.dropout)) for i in range(options.depth)],
        ("head", nn.Linear(WIDTH, CLASSES, bias_attr=False)),
    )


model = Model(
    "mlp",
    build,
    lambda rng: pattern_batch(rng, (ROWS, SEQUENCE), WIDTH),
    cross_entropy,
    Plan(blocks="block*", columns=["*.up"], rows=["*.down"]),
    learning_rate=0.005,
    sgd_learning_rate=0.1,
)
