"""A user's model, with a frozen layer and a mean loss that stays partial over the ranks."""

import numpy as np
from paddle import nn

from ampcheck.models.api import Model


def build(_):
    network = nn.Sequential(nn.Linear(4, 4, bias_attr=False), nn.Linear(4, 1, bias_attr=False))
    network[0].weight.set_value(np.eye(4, dtype="float32"))
    network[0].weight.stop_gradient = True
    return network


def batch(rng):
    inputs = rng.normal(size=(16, 4)).astype("float32")
    return inputs, inputs.sum(1, keepdims=True)


def loss(output, labels):
    return (output - labels).square().mean()


model = Model("regression", build, batch, loss, learning_rate=0.1, supports=["static", "accum"])
