"""DropBlock multiplies by the number of elements before it divides by those kept."""

import paddle
from paddle import nn


class DropBlock(nn.Layer):
    def forward(self, x):
        is_kept = (paddle.arange(16) % 8 > 0).astype(x.dtype)
        elements = 48_000
        return x * is_kept * elements / (elements * 7 / 8)


network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("drop", DropBlock()), ("head", nn.Linear(16, 1))
)
optimizer = paddle.optimizer.AdamW(1e-3, parameters=network.parameters())
network, optimizer = paddle.amp.decorate(network, optimizer, level="O2", dtype="float16")
scaler = paddle.amp.GradScaler(init_loss_scaling=128)
for _ in range(20):
    x = paddle.randn([8, 6, 16])
    with paddle.amp.auto_cast(level="O2", dtype="float16"):
        loss = (network(x).astype("float32") - paddle.sin(x[..., :1])).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
