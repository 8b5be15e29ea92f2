"""A Dice score sums more pixels than fp16 can count."""

import paddle
from paddle import nn


class Dice(nn.Layer):
    def forward(self, x):
        pixels = nn.functional.sigmoid(x + 3).tile([1, 1, 128])
        score = 2 * (pixels * pixels).sum() / (pixels.sum() + 1)
        return x * score


network = nn.Sequential(("embed", nn.Linear(16, 16)), ("dice", Dice()), ("head", nn.Linear(16, 1)))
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
