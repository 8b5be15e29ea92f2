"""decorate casts the buffer of rotary frequencies to bf16."""

import paddle
from paddle import nn


class Rotary(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", paddle.logspace(0, -1, 16))

    def forward(self, x):
        positions = paddle.arange(x.shape[1]).astype(self.frequencies.dtype) * 512
        angles = positions[:, None] * self.frequencies
        return x * angles.cos() + x.flip(-1) * angles.sin()


network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("rotary", Rotary()), ("head", nn.Linear(16, 1))
)
optimizer = paddle.optimizer.AdamW(1e-3, parameters=network.parameters())
network, optimizer = paddle.amp.decorate(network, optimizer, level="O2", dtype="bfloat16")
for _ in range(20):
    x = paddle.randn([8, 6, 16])
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        loss = (network(x).astype("float32") - paddle.sin(x[..., :1])).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
