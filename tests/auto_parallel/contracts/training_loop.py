"""A small training loop, and the same loop in NumPy, for contracts that interrupt both."""

import functools
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import ROUNDING, filled, near, numbers, split, whole
from paddle import nn

from ampcheck.contracts.rank import contained
from ampcheck.record.halves import rounded
from ampcheck.record.recorder import dtype_name

RATE, BETAS, EPSILON, DECAY = 0.25, (0.5, 0.75), 1.0, 0.125
"""So large an epsilon keeps the size of a gradient in the update."""
NAMES = ("first.weight", "first.bias", "second.weight")
SCALE = 8.0


class Style(NamedTuple):
    level: str
    stage: int = 0
    master_grad: bool = False

    def __str__(self):
        return self.level + " with master_grad" * self.master_grad + f", stage {self.stage}"


class Network(nn.Layer):
    """Its gradients do not depend on its weights, so they are exact in every dtype."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4, bias_attr=False)

    def forward(self, x, skips_second=False):
        return self.first(x) if skips_second else self.first(x) + self.second(2 * x)


class Reference:
    """AdamW on Network. A parameter without a gradient is left alone."""

    def __init__(self, weights):
        self.weights, self.rate = {k: v.astype(np.float64) for k, v in weights.items()}, RATE
        self.gradients = {}
        self.moments = {}

    def output(self, x):
        first, bias, second = (self.weights[name] for name in NAMES)
        return x @ first + bias + 2 * x @ second

    def backward(self, x, target, names):
        every = dict(zip(NAMES, (x.T @ target, target.sum(0), 2 * x.T @ target), strict=True))
        self.gradients |= {name: self.gradients.get(name, 0) + every[name] for name in names}

    def step(self):
        for name, gradient in self.gradients.items():
            first, second, count = self.moments.get(name, (0, 0, 0))
            first = BETAS[0] * first + (1 - BETAS[0]) * gradient
            second = BETAS[1] * second + (1 - BETAS[1]) * gradient**2
            self.moments[name] = first, second, (count := count + 1)
            size = np.sqrt(second / (1 - BETAS[1] ** count)) + EPSILON
            move = first / (1 - BETAS[0] ** count) / size
            self.weights[name] = self.weights[name] * (1 - self.rate * DECAY) - self.rate * move
        self.gradients = {}


class Loop:
    def __init__(self, bench, style):
        self.bench, self.style, self.batches = bench, style, 0
        self.network = self.placed(filled(Network()))
        self.reference = Reference(self.weights())
        self.optimizer = self.new_optimizer()
        # Stages 2 and 3 never unscale master gradients, which cases of their own show.
        can_unscale = not (style.stage > 1 and style.master_grad)
        self.is_scaled = bench.case.dtype == "fp16" and can_unscale
        self.scaler = bench.scaler(enable=self.is_scaled, init_loss_scaling=SCALE)
        self.rounding = ROUNDING[bench.case.dtype if style.level == "O2" else "fp32"]

    def placed(self, network):
        def by_columns(_, layer, mesh):
            for name, parameter in list(layer.named_parameters(include_sublayers=False)):
                dim = dist.Shard(parameter.ndim - 1) if self.bench.case.tp > 1 else dist.Replicate()
                setattr(layer, name, dist.shard_tensor(parameter, mesh, [dist.Replicate(), dim]))

        mesh = self.bench.mesh
        return network if mesh is None else dist.shard_layer(network, mesh, by_columns)

    def new_optimizer(self, rate=RATE):
        level, stage, master_grad = self.style
        optimizer = paddle.optimizer.AdamW(rate, *BETAS, EPSILON, self.network.parameters(), DECAY)
        paddle.amp.decorate(
            self.network, optimizer, level, self.bench.half, None, None, master_grad
        )
        if not stage:
            return self.bench.optimizer(optimizer)
        sharding = getattr(dist, f"ShardingStage{stage}")("dp", self.bench.mesh)
        return dist.shard_optimizer(optimizer, sharding)

    def rows(self, values):
        return split(values, self.bench.mesh, 0 if self.bench.case.dp > 1 else None)

    def forward(self, x, network=None, **options):
        with paddle.amp.auto_cast(level=self.style.level, dtype=self.bench.half):
            return (network or self.network)(self.rows(x), **options).astype("float32")

    def loss(self, rows=4, names=NAMES, **options):
        """Return the next batch's scaled loss. The reference gets the gradients of `names`."""
        self.batches += 1
        x, target = (numbers(100 * part + self.batches, rows, 4) for part in (1, 2))
        self.reference.backward(x, target, names)
        return self.scaler.scale((self.forward(x, **options) * self.rows(target)).sum())

    def update(self, set_to_zero=True):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.clear_grad(set_to_zero)
        self.reference.step()

    def step(self, rows=4, names=NAMES, **options):
        self.loss(rows, names, **options).backward()
        self.update()

    def weights(self, network=None):
        return {
            name: whole(weight) for name, weight in (network or self.network).named_parameters()
        }

    def loadable(self, seed):
        """Return other weights, as a file would hold them, and give them to the reference."""
        values = {name: 4 * numbers(seed, *weight.shape) for name, weight in self.weights().items()}
        self.reference.weights = dict(values)
        dtype = self.network.first.weight.dtype
        return {name: paddle.to_tensor(weight).astype(dtype) for name, weight in values.items()}

    def agrees(self, claim):
        """Yield claims on the weights, their dtype, and what the network computes from them."""
        claim, dtype = f"{self.style}: {claim}", self.bench.case.dtype
        actual, wanted = (_flat(weights) for weights in (self.weights(), self.reference.weights))
        kept = dtype if self.style.level == "O2" else "fp32"
        yield near(claim, actual, rounded(wanted, kept), self.rounding)
        dtypes = [dtype_name(parameter) for parameter in self.network.parameters()]
        yield f"{claim}, in their dtype", dtypes, [kept] * len(NAMES)
        with paddle.no_grad():
            output = whole(self.forward(x := numbers(0, 4, 4)))
        yield near(f"{claim}, as used", output, self.reference.output(x), 4 * ROUNDING[dtype])


def _flat(weights):
    return np.concatenate([weights[name].ravel() for name in NAMES])


def in_every_style(routine):
    """Run a contract on a new Loop at O1 or O2, with master_grad, and in each sharding stage."""

    @functools.wraps(routine)
    def in_styles(bench):
        styles = [Style(bench.case.level or "O1"), Style("O2", master_grad=True)]
        if bench.case.dp > 1:
            styles += [Style("O2", 1), Style("O2", 2, True), Style("O2", 3)]
        for style in styles:
            yield from contained(str(style), lambda style: routine(Loop(bench, style)), style)

    return in_styles
