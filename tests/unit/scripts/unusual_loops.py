"""Training whose data, parameters or gradients are out of the ordinary.

Usage: unusual_loops.py NAME...    Each name trains a new network with a new optimizer.
"""

import os
import random
import sys
import time

import numpy as np
import paddle
from paddle import nn

STEPS = 8


class Activation(paddle.autograd.PyLayer):
    """tanh, whose gradient in half precision is multiplied by `factor`."""

    @staticmethod
    def forward(context, x, factor):
        context.factor = 1.0 if x.dtype == paddle.float32 else factor
        context.save_for_backward(y := paddle.tanh(x))
        return y

    @staticmethod
    def backward(context, gradient):
        (y,) = context.saved_tensor()
        factors = paddle.to_tensor(np.full(y.shape, context.factor, "float32"))
        return gradient * (1 - y * y) * factors.astype(y.dtype)


class Network(nn.Layer):
    def __init__(self, factor=1.0, outputs=4):
        super().__init__()
        self.first, self.last = nn.Linear(8, 32), nn.Linear(32, outputs)
        self.dropout, self.factor = nn.Dropout(0.3), factor

    def forward(self, x):
        return self.last(self.dropout(Activation.apply(self.first(x), self.factor)))


def in_bf16(network, x):
    with paddle.amp.auto_cast(dtype="bfloat16"):
        return network(x).astype("float32")


def learn(loss, optimizer):
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()


def train(batches, factor=1.0):
    """`batches` gives inputs, labels and a weight for the loss."""
    network = Network(factor)
    optimizer = paddle.optimizer.AdamW(parameters=network.parameters())
    for _, (x, labels, weight) in zip(range(STEPS), batches, strict=False):
        output = in_bf16(network, paddle.to_tensor(x))
        learn(weight * (output - paddle.to_tensor(labels)).square().mean(), optimizer)


def drawn(generator, weight=lambda: 1.0):
    while True:
        x, labels = (generator.normal(size=(16, n)).astype("float32") for n in (8, 4))
        yield x, labels, weight()


def unseeded():
    """No tensor carries the loss's weight, so only the first run's seeds give it again."""
    random.seed()
    np.random.seed(time.time_ns() % 2**32)
    paddle.seed(os.getpid())
    sources = random, np.random, random.SystemRandom(), random.Random(), np.random.RandomState()
    train(drawn(np.random.default_rng(), lambda: 1 + sum(source.random() for source in sources)))


def unseeded_and_wrong():
    train(drawn(np.random.default_rng()), factor=-3.0)


def seeded_by_the_clock(factor=1.0):
    train(drawn(np.random.Generator(np.random.PCG64(time.time_ns()))), factor)


def seeded_by_the_clock_and_wrong():
    seeded_by_the_clock(factor=-3.0)


class Rows(paddle.io.Dataset):
    def __len__(self):
        return 16 * STEPS

    def __getitem__(self, index):
        x = np.frombuffer(os.urandom(8), np.int8).astype("float32") / 64
        return {"x": x, "labels": paddle.randn([4]).numpy()}


def loader(workers=0):
    batches = paddle.io.DataLoader(Rows(), batch_size=16, shuffle=True, num_workers=workers)
    train((batch["x"], batch["labels"], 1.0) for batch in batches)


def loader_with_workers():
    loader(workers=1)


def frozen_critic():
    maker, critic = Network(outputs=8), Network()
    of_maker = paddle.optimizer.Adam(parameters=maker.parameters())
    of_critic = paddle.optimizer.Adam(parameters=critic.parameters())
    for _ in range(STEPS):
        for is_frozen, sign, optimizer in ((True, -1, of_maker), (False, 1, of_critic)):
            for parameter in critic.parameters():
                parameter.stop_gradient = is_frozen
            fake = in_bf16(maker, paddle.randn([16, 8]))
            scores = in_bf16(critic, fake if is_frozen else fake.detach())
            learn(nn.functional.softplus(sign * scores).mean(), optimizer)


def unfrozen_later(factor=1.0):
    network = Network(factor)
    optimizer = paddle.optimizer.AdamW(parameters=network.parameters())
    for step in range(STEPS + 2):
        network.first.weight.stop_gradient = network.first.bias.stop_gradient = step < 2
        network.last.bias.stop_gradient = step > STEPS - 2
        learn(in_bf16(network, paddle.randn([16, 8])).square().mean(), optimizer)


def unfrozen_later_and_wrong():
    unfrozen_later(factor=-3.0)


def sparse(kind=paddle.optimizer.Adam, **options):
    network = nn.Sequential(nn.Embedding(40, 8, sparse=True), Network())
    optimizer = kind(0.01, parameters=network.parameters(), **options)
    for _ in range(STEPS):
        for _ in range(2):
            in_bf16(network, paddle.randint(0, 40, [16])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)


def sparse_with_sgd():
    sparse(paddle.optimizer.SGD)


def sparse_and_lazy():
    sparse(lazy_mode=True)


def given_gradient():
    network = Network()
    optimizer = paddle.optimizer.SGD(0.01, parameters=network.parameters())
    for _ in range(STEPS):
        output = in_bf16(network, paddle.randn([16, 8]))
        output.backward(output.detach() / 64)
        optimizer.step()
        optimizer.clear_grad()


def backward_in_two_stages():
    body, head = Network(outputs=8), Network()
    optimizer = paddle.optimizer.SGD(0.01, parameters=body.parameters() + head.parameters())
    for _ in range(STEPS):
        sent = in_bf16(body, paddle.randn([16, 8]))
        received = sent.detach()
        received.stop_gradient = False
        in_bf16(head, received).square().mean().backward()
        paddle.autograd.backward([sent], [received.grad])
        optimizer.step()
        optimizer.clear_grad()


def late_nan():
    network = nn.Linear(8, 1)
    optimizer = paddle.optimizer.SGD(0.01, parameters=network.parameters())
    scaler = paddle.amp.GradScaler(init_loss_scaling=1024)
    for step in range(60):
        loss = network(paddle.randn([4, 8])).square().mean() * (np.nan if step >= 55 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()


def nan_that_the_loop_skips():
    network = nn.Linear(8, 1)
    optimizer = paddle.optimizer.SGD(0.01, parameters=network.parameters())
    for step in range(STEPS):
        loss = network(paddle.randn([4, 8])).square().mean() * (np.nan if step >= 3 else 1)
        loss.backward()
        if paddle.isfinite(loss):
            optimizer.step()
        optimizer.clear_grad()


def guarded(is_bad=lambda loss: not paddle.isfinite(loss), nan_steps=(3, 5)):
    network = Network()
    optimizer = paddle.optimizer.SGD(0.01, parameters=network.parameters())
    for step in range(STEPS):
        loss = in_bf16(network, paddle.randn([16, 8])).square().mean()
        loss *= np.nan if step in nan_steps else 1
        float(paddle.to_tensor(np.inf))  # a metric that is not finite does no harm
        if is_bad(loss):
            continue
        learn(loss, optimizer)


def guarded_by_its_value():
    guarded(lambda loss: np.isnan(loss.detach().item()))


def guarded_and_finite():
    guarded(nan_steps=())


def long_run(wrong_from=90):
    network = Network()
    optimizer = paddle.optimizer.Momentum(0.01, parameters=network.parameters(), weight_decay=0.01)
    for step in range(90):
        network.factor = -3.0 if step >= wrong_from else 1.0
        learn(in_bf16(network, paddle.randn([16, 8])).square().mean(), optimizer)


def long_run_wrong_at_the_end():
    long_run(wrong_from=86)


def beside_an_fp32_network():
    network, helper = Network(), nn.Linear(4, 1)
    optimizers = [paddle.optimizer.SGD(0.01, part.parameters()) for part in (helper, network)]
    for _ in range(STEPS):
        helper(in_bf16(network, paddle.randn([16, 8]))).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()


def both_scaled_first():
    """Two losses are scaled, each by a scaler of its own, before either optimizer steps."""
    networks = Network(), Network()
    optimizers = [paddle.optimizer.SGD(0.01, network.parameters()) for network in networks]
    scalers = [paddle.amp.GradScaler(init_loss_scaling=scale) for scale in (256, 1024)]
    for _ in range(STEPS):
        with paddle.amp.auto_cast():
            outputs = [network(paddle.randn([16, 8])).astype("float32") for network in networks]
        losses = [s.scale(y.square().mean()) for s, y in zip(scalers, outputs, strict=True)]
        for loss, scaler, optimizer in zip(losses, scalers, optimizers, strict=True):
            optimizer.clear_grad()
            loss.backward()
            scaler.step(optimizer)
            scaler.update()


def beside_a_discarded_optimizer():
    network = Network()
    paddle.optimizer.SGD(0.01, network.parameters())
    optimizer = paddle.optimizer.SGD(0.01, network.last.parameters())
    for _ in range(2):
        learn(in_bf16(network, paddle.randn([16, 8])).square().mean(), optimizer)


for name in sys.argv[1:]:
    globals()[name]()
