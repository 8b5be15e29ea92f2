"""auto_cast is fp16 with no scaler, so small gradients become zero."""

import paddle
from paddle import nn

network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("act", nn.Tanh()), ("head", nn.Linear(16, 1))
)
optimizer = paddle.optimizer.AdamW(1e-3, parameters=network.parameters())
for _ in range(20):
    x = paddle.randn([8, 6, 16])
    with paddle.amp.auto_cast(level="O1", dtype="float16"):
        loss = 1e-7 * (network(x).astype("float32") - x[..., :1]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
