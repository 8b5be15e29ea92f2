"""Fails in the way that its argument names. Each needs another kind of cure."""

import sys

import paddle
from paddle import nn

KIND = sys.argv[1]


class Rotary(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", paddle.logspace(0, -1, 16))

    def forward(self, x):
        angles = paddle.arange(3000, 3006, dtype="float32")[:, None] * self.frequencies
        return x * angles.cos().astype(x.dtype)


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(16, 16), nn.Linear(16, 1)
        self.middle = Rotary() if KIND == "buffer" else nn.Tanh()

    def forward(self, x):
        x = self.middle(self.embed(x))
        if KIND == "own-cast":
            x = x + paddle.sin(paddle.arange(70_000, 70_006).astype(x.dtype))[:, None]
        return self.head(x)


def loss_of(output, labels):
    if KIND == "plain-function":
        return (500 * (output - labels.astype(output.dtype))).square().mean() / 250_000
    size = 1e-7 if KIND == "low-scale" else 1
    return size * (output.astype("float32") - labels).square().mean()


network = Network()
optimizer = paddle.optimizer.AdamW(1e-3, parameters=network.parameters())
network, optimizer = paddle.amp.decorate(network, optimizer, level="O2", dtype="float16")
scale = {"high-scale": 2**22, "low-scale": 2}.get(KIND, 128)
scaler = paddle.amp.GradScaler(init_loss_scaling=scale, use_dynamic_loss_scaling=False)
for _ in range(20):
    x = paddle.randn([8, 6, 16])
    with paddle.amp.auto_cast(level="O2", dtype="float16"):
        output = network(x)
    scaler.scale(loss_of(output, x[..., :1])).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
