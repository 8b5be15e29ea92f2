"""An SE-ResNeXt-style network: grouped convolutions, batch norm, and squeeze and excitation."""

from paddle import nn

from ampcheck.models.api import BuildOptions, Model, Plan
from ampcheck.models.tasks import CLASSES, ROWS, cross_entropy, pattern_batch
from ampcheck.paddle_types import Layer, Tensor

CHANNELS, SIDE = 8, 8


def _convolution(inputs: int, size: int, groups: int = 1) -> Layer:
    convolution = nn.Conv2D(inputs, CHANNELS, size, 1, size // 2, groups=groups, bias_attr=False)
    # SiLU, not ReLU: in so small a network, one ReLU flipped by rounding would dominate the error.
    return nn.Sequential(
        ("convolution", convolution), ("norm", nn.BatchNorm2D(CHANNELS)), ("activation", nn.Silu())
    )


class ExcitationBlock(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.grouped, self.mix = _convolution(CHANNELS, 3, groups=2), _convolution(CHANNELS, 1)
        self.squeeze, self.activation = nn.Linear(CHANNELS, 4, bias_attr=False), nn.Silu()
        self.excite = nn.Linear(4, CHANNELS, bias_attr=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.mix(self.grouped(x))
        gates = nn.functional.sigmoid(self.excite(self.activation(self.squeeze(y.mean([2, 3])))))
        return x + y * gates.unsqueeze([2, 3])


def build(options: BuildOptions) -> Layer:
    return nn.Sequential(
        ("stem", _convolution(3, 3)),
        ("pool", nn.AvgPool2D(2)),
        *[(f"block{i}", ExcitationBlock()) for i in range(options.depth)],
        ("average", nn.AdaptiveAvgPool2D(1)),
        ("flatten", nn.Flatten()),
        ("head", nn.Linear(CHANNELS, CLASSES)),
    )


model = Model(
    "resnext",
    build,
    lambda rng: pattern_batch(rng, (ROWS,), 3, SIDE, SIDE),
    cross_entropy,
    Plan(blocks="block*", columns=["*.squeeze"], rows=["*.excite"]),
    sgd_learning_rate=0.2,
)
