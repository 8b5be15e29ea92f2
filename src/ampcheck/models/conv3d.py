"""A small volumetric network, which covers conv3d and pool3d."""

import paddle
from paddle import nn

from ampcheck.models.api import BuildOptions, Model, Plan
from ampcheck.models.tasks import CLASSES, ROWS, cross_entropy, pattern_batch
from ampcheck.paddle_internals.amp import amp_state
from ampcheck.paddle_types import Layer, Tensor

CHANNELS, SIDE = 4, 4


class Convolution(nn.Conv3D):
    """conv3d is on none of Paddle's lists, so O1 would leave it in fp32."""

    def forward(self, x: Tensor) -> Tensor:
        _, dtype = amp_state()
        if dtype == "float32":
            return super().forward(x)
        with paddle.amp.auto_cast(custom_white_list=["conv3d"], dtype=dtype):
            return super().forward(x)


class VolumeBlock(nn.Layer):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.convolution = Convolution(CHANNELS, CHANNELS, 3, padding=1, bias_attr=False)
        # The activations would otherwise grow with depth, and SGD would diverge at six blocks.
        self.convolution.weight.set_value(self.convolution.weight * (2 / depth))
        self.activation = nn.Silu()

    def forward(self, x: Tensor) -> Tensor:
        return x + self.activation(self.convolution(x))


def build(options: BuildOptions) -> Layer:
    return nn.Sequential(
        ("stem", Convolution(2, CHANNELS, 1, bias_attr=False)),
        *[(f"block{i}", VolumeBlock(options.depth)) for i in range(options.depth)],
        ("pool", nn.AvgPool3D(2)),
        ("flatten", nn.Flatten()),
        ("up", nn.Linear(CHANNELS * 8, 8)),
        ("activation", nn.Silu()),
        ("down", nn.Linear(8, CLASSES)),
    )


model = Model(
    "conv3d",
    build,
    lambda rng: pattern_batch(rng, (ROWS,), 2, SIDE, SIDE, SIDE),
    cross_entropy,
    Plan(blocks="block*", columns=["up"], rows=["down"]),
    learning_rate=0.005,
    sgd_learning_rate=0.05,
)
