"""The epsilon of normalize is zero in fp16, so a row of padding gives 0 / 0."""

import paddle
from paddle import nn


class Normalize(nn.Layer):
    def forward(self, x):
        padded = paddle.concat([x, paddle.zeros_like(x[:, :1])], axis=1)
        return x + nn.functional.normalize(padded, axis=-1).mean(1, keepdim=True)


network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("norm", Normalize()), ("head", nn.Linear(16, 1))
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
