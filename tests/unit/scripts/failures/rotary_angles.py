"""auto_cast runs the product of positions and frequencies in bf16."""

import paddle
from paddle import nn


class Rotary(nn.Layer):
    def forward(self, x):
        positions = paddle.arange(3000, 3000 + x.shape[1], dtype="float32")
        angles = paddle.matmul(positions[:, None], paddle.logspace(0, -1, 16)[None])
        return x * angles.cos() + x.flip(-1) * angles.sin()


network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("rotary", Rotary()), ("head", nn.Linear(16, 1))
)
optimizer = paddle.optimizer.AdamW(1e-3, parameters=network.parameters())
for _ in range(20):
    x = paddle.randn([8, 6, 16])
    with paddle.amp.auto_cast(level="O1", dtype="bfloat16"):
        loss = (network(x).astype("float32") - paddle.sin(x[..., :1])).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
