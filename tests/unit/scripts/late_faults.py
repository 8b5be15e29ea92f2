"""Training that goes wrong late, or that leaves a check without its evidence.

Usage: late_faults.py NAME...    Each name trains a new network with a new optimizer.
"""

import math
import sys

import paddle
from paddle import nn

STEPS = {"nan-gradients": 16, "nan-loss": 56, "skipping": 20, "short": 3}


class Spoiled(paddle.autograd.PyLayer):
    """Multiplies the gradient, in half precision only."""

    @staticmethod
    def forward(context, x, factor):
        context.factor = 1.0 if x.dtype == paddle.float32 else factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor


def train(name):
    paddle.seed(0)
    network = nn.Linear(8, 4)
    kind = paddle.optimizer.RMSProp if name == "clipped-weights" else paddle.optimizer.SGD
    optimizer = kind(0.01, parameters=network.parameters())
    scale = {"skipping": 2.0**17, "all-skipped": 2.0**60}.get(name, 1024)
    scaler = paddle.amp.GradScaler(name != "bf16-nan-gradients", scale, incr_every_n_steps=2)
    dtype = "bfloat16" if name == "bf16-nan-gradients" else "float16"
    for step in range(STEPS.get(name, 8)):
        is_spoiled = step >= {"nan-gradients": 9, "bf16-nan-gradients": 4}.get(name, math.inf)
        is_on = {"warm-up": step > 3, "cool-down": step < 3}.get(name, True)
        with paddle.amp.auto_cast(is_on, dtype=dtype):
            output = Spoiled.apply(network(paddle.randn([16, 8])), math.nan if is_spoiled else 1.0)
        loss = output.astype("float32").square().mean()
        if name == "nan-loss" and step in (52, 53):
            loss += math.nan
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        if name == "clipped-weights":
            network.weight.set_value(network.weight.clip(-0.2, 0.2))


for wanted in sys.argv[1:]:
    if wanted == "in-fp32":
        raise OSError("a data worker died")
    if not wanted.startswith("in-"):
        train(wanted)
