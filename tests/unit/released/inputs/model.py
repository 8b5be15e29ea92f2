"""The stored checkpoints know this file by its checksum, so it must not change."""

import paddle
from paddle import nn

import ampcheck


class Gated(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)
        self.register_buffer("gate", paddle.full([8], 0.5))

    def forward(self, x):
        return self.down(paddle.tanh(self.up(x)) * self.gate)


def batch(rng):
    inputs = rng.normal(size=(64, 4)).astype("float32")
    return inputs, inputs.argmax(axis=1)


def loss(logits, labels):
    return nn.functional.cross_entropy(logits.astype("float32"), labels, reduction="none").mean()


model = ampcheck.Model("gated", lambda options: Gated(), batch, loss, learning_rate=0.05)
