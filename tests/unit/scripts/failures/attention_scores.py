"""Query times key overflows before it is scaled."""

import paddle
from paddle import nn


class Attention(nn.Layer):
    def forward(self, x):
        query = key = 100 * x
        scores = paddle.matmul(query, key, transpose_y=True) / 40_000
        return paddle.matmul(nn.functional.softmax(scores), x)


network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("attention", Attention()), ("head", nn.Linear(16, 1))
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
