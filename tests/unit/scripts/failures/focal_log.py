"""A sigmoid underflows to zero, and a focal loss takes its logarithm."""

import paddle
from paddle import nn


class Focal(nn.Layer):
    def forward(self, x):
        probability = nn.functional.sigmoid(x - 18)
        return -0.05 * (1 - probability) ** 2 * paddle.log(probability)


network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("focal", Focal()), ("head", nn.Linear(16, 1))
)
optimizer = paddle.optimizer.AdamW(1e-3, parameters=network.parameters())
scaler = paddle.amp.GradScaler(init_loss_scaling=128)
for _ in range(20):
    x = paddle.randn([8, 6, 16])
    with paddle.amp.auto_cast(level="O1", dtype="float16"):
        loss = (network(x).astype("float32") - paddle.sin(x[..., :1])).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
