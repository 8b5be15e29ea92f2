"""A vector divided by its small squared norm overflows."""

import paddle
from paddle import nn


class Keys(nn.Layer):
    def forward(self, x):
        direction = x / 20
        keys = 20_000 * direction / direction.square().sum(-1, keepdim=True)
        return paddle.tanh(keys / 100_000)


network = nn.Sequential(("embed", nn.Linear(16, 16)), ("keys", Keys()), ("head", nn.Linear(16, 1)))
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
