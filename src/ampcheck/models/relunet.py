"""A convolutional network with ReLU and max pooling, under Momentum with a stepped rate.

A rounding error can flip a ReLU or a pool's maximum, so correct runs have large, uneven errors.
"""

import paddle
from paddle import nn

from ampcheck.models.api import BuildOptions, Model, Plan
from ampcheck.models.tasks import CLASSES, ROWS, pattern_batch
from ampcheck.paddle_types import Layer, Optimizer

CHANNELS, SIDE = 8, 8


def build(options: BuildOptions) -> Layer:
    return nn.Sequential(
        ("stem", nn.Conv2D(3, CHANNELS, 3, padding=1, bias_attr=False)),
        ("norm", nn.BatchNorm2D(CHANNELS)),
        ("first", nn.Sequential(nn.ReLU(), nn.MaxPool2D(2))),
        ("convolution", nn.Conv2D(CHANNELS, CHANNELS, 3, padding=1)),
        ("second", nn.Sequential(nn.ReLU(), nn.MaxPool2D(2), nn.Flatten())),
        ("up", nn.Linear(4 * CHANNELS, 16)),
        ("activation", nn.ReLU()),
        ("down", nn.Linear(16, CLASSES)),
    )


def optimizer(network: Layer) -> Optimizer:
    rate = paddle.optimizer.lr.StepDecay(0.01, step_size=8, gamma=0.5)
    return paddle.optimizer.Momentum(rate, 0.9, network.parameters(), weight_decay=1e-4)


model = Model(
    "relunet",
    build,
    lambda rng: pattern_batch(rng, (2 * ROWS,), 3, SIDE, SIDE),
    nn.functional.cross_entropy,
    Plan(columns=["up"], rows=["down"]),
    optimizer=optimizer,
)
