"""Features grow with each round of a fusion, until a convolution overflows."""

import paddle
from paddle import nn


class Fusion(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1D(6, 6, 1, weight_attr=nn.initializer.Constant(3), bias_attr=False)

    def forward(self, x):
        for _ in range(4):
            x = x + self.conv(x)
        return x / 100_000


network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("fusion", Fusion()), ("head", nn.Linear(16, 1))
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
