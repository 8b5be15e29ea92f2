"""A user's model that starts with a depthwise convolution, which is on none of AMP's lists."""

from paddle import nn

from ampcheck.models.api import Model


def build(_):
    convolution = nn.Conv2D(2, 2, 3, groups=2, bias_attr=False)
    return nn.Sequential(convolution, nn.Flatten(), nn.Linear(8, 1, bias_attr=False))


def batch(rng):
    inputs = rng.normal(size=(16, 2, 4, 4)).astype("float32")
    return inputs, inputs[:, 0, 1, 1:2]


def loss(output, labels):
    return (output.astype("float32") - labels).square().mean()


model = Model("depthwise", build, batch, loss, supports=["static"])
