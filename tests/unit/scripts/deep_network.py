"""A deep batch-norm and ReLU network, whose gradients rounding moves a lot.

Usage: deep_network.py FACTOR...    Each trains a new network, with a wrong gradient in its
first block: FACTOR times the right one. With "average" for FACTOR, the gradient is right, and the
script keeps a moving average in bf16. With "gaps", the gradient is zero at every fourth step.
With "late", it is 20% too small in the last 4 of 14 steps. With "rows", the first weight's gradient
loses 3 of its 32 rows. "steep" is right and shallow, and rounding between two layers' outputs
turns its gradients.
"""

import sys

import paddle
from paddle import nn

FACTORS = {"gaps": [1.0, 1.0, 1.0, 0.0] * 2, "late": [1.0] * 10 + [0.8] * 4}
FACTORS |= {name: [1.0] * 8 for name in ("average", "rows", "steep")}
KEPT_ROWS = (paddle.arange(32) >= 3).astype("float32")[:, None]


class Scaled(paddle.autograd.PyLayer):
    """Multiplies the gradient, in half precision only."""

    @staticmethod
    def forward(context, x, factor):
        context.factor = 1.0 if x.dtype == paddle.float32 else factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor


class Steep(nn.Layer):
    def forward(self, x):
        return paddle.sin(110 * x)


def block():
    return nn.Sequential(nn.Linear(32, 32, bias_attr=False), nn.BatchNorm1D(32), nn.ReLU())


for name in sys.argv[1:]:
    factors = FACTORS.get(name) or [float(name)] * 8
    paddle.seed(0)
    stem, rest = block(), nn.Sequential(*(block() for _ in range(9)), nn.Linear(32, 4))
    if name == "steep":
        rest = nn.Sequential(nn.Linear(32, 32), Steep(), nn.Linear(32, 4))
    rate = 1e-6 if name == "steep" else 0.01
    optimizer = paddle.optimizer.Momentum(rate, parameters=stem.parameters() + rest.parameters())
    average = stem[0].weight.detach().astype("bfloat16")
    for factor in factors:
        with paddle.amp.auto_cast(dtype="bfloat16"):
            hidden = stem(paddle.randn([32, 32]))
            center = (hidden - hidden.mean()).mean()  # only rounding, which harms no gradient
            logits = rest(Scaled.apply(hidden, factor))
        if name == "rows" and logits.dtype != paddle.float32:
            stem[0].weight.register_hook(lambda gradient: gradient * KEPT_ROWS)
        nn.functional.cross_entropy(logits.astype("float32"), paddle.randint(0, 4, [32])).backward()
        optimizer.step()
        optimizer.clear_grad()
        if name == "average":
            average = 0.999 * average + 0.001 * stem[0].weight.detach().astype("bfloat16")
