"""Small gradients become zero at a fixed, low loss scale."""

import paddle
from paddle import nn

network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("act", nn.Tanh()), ("head", nn.Linear(16, 1))
)
optimizer = paddle.optimizer.AdamW(1e-3, parameters=network.parameters())
scaler = paddle.amp.GradScaler(init_loss_scaling=2, use_dynamic_loss_scaling=False)
for _ in range(20):
    x = paddle.randn([8, 6, 16])
    with paddle.amp.auto_cast(level="O1", dtype="float16"):
        loss = 1e-7 * (network(x).astype("float32") - x[..., :1]).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
