"""Training that is not a plain loop."""

import numpy as np
import paddle
from paddle import nn

ROWS = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")


def fit():
    network = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1D(16), nn.ReLU(), nn.Linear(16, 4))
    model = paddle.Model(network)
    optimizer = paddle.optimizer.Momentum(0.01, parameters=network.parameters(), weight_decay=0.01)
    model.prepare(optimizer, nn.CrossEntropyLoss(), amp_configs={"level": "O1"})
    data = paddle.io.TensorDataset(
        [paddle.to_tensor(ROWS), paddle.to_tensor(ROWS[:, :4].argmax(1))]
    )
    model.fit(data, batch_size=8, epochs=1, verbose=0)


def gan():
    maker, judge = (nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, n)) for n in (8, 1))
    of_maker, of_judge = (
        paddle.optimizer.Adam(parameters=network.parameters()) for network in (maker, judge)
    )
    for _ in range(8):
        real, noise = paddle.to_tensor(ROWS), paddle.randn([64, 8])
        with paddle.amp.auto_cast(dtype="bfloat16"):
            loss = (judge(maker(noise).detach()) - judge(real)).astype("float32").exp().mean()
        of_judge.clear_grad()
        loss.backward()
        of_judge.step()
        with paddle.amp.auto_cast(dtype="bfloat16"):
            loss = (-judge(maker(noise))).astype("float32").exp().mean()
        of_maker.clear_grad()
        loss.backward()
        of_maker.step()


def endless():
    weight = paddle.create_parameter([4], "float32")
    optimizer = paddle.optimizer.SGD(0.01, [weight])
    try:
        while True:
            weight.square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
    finally:
        print("saving over the last checkpoint")


def drops_every_loss():
    network = nn.Linear(8, 1)
    optimizer = paddle.optimizer.SGD(0.01, network.parameters())
    while True:
        loss = network(paddle.to_tensor(ROWS)).mean() * np.nan
        if np.isfinite(float(loss)):
            loss.backward()
            optimizer.step()


STYLES = {style.__name__: style for style in (fit, gan, endless, drops_every_loss)}
