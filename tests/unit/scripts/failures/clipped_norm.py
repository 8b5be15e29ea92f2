"""Large fp16 gradients overflow in the norm that clips them."""

import paddle
from paddle import nn

network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("act", nn.Tanh()), ("head", nn.Linear(16, 1))
)
optimizer = paddle.optimizer.AdamW(
    1e-3, parameters=network.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0)
)
network, optimizer = paddle.amp.decorate(network, optimizer, level="O2", dtype="float16")
scaler = paddle.amp.GradScaler(init_loss_scaling=1)
for _ in range(20):
    x = paddle.randn([8, 6, 16])
    with paddle.amp.auto_cast(level="O2", dtype="float16"):
        loss = 2000 * (network(x).astype("float32") - x[..., :1]).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
