"""Updates are too small to move weights that are stored in bf16 alone."""

import paddle
from paddle import nn

network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("act", nn.Tanh()), ("head", nn.Linear(16, 1))
)
optimizer = paddle.optimizer.AdamW(1e-5, parameters=network.parameters())
network, optimizer = paddle.amp.decorate(
    network, optimizer, level="O2", dtype="bfloat16", master_weight=False
)
for _ in range(20):
    x = paddle.randn([8, 6, 16])
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        loss = (network(x).astype("float32") - paddle.sin(x[..., :1])).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
