"""A mask of -1e9 is -inf in fp16, and a row of padding gets NaN."""

import paddle
from paddle import nn


class Attention(nn.Layer):
    def forward(self, x):
        scores = x @ x.transpose([0, 2, 1]) / 4
        is_seen = paddle.tril(paddle.ones([6, 6]), -1)
        mask = ((1 - is_seen) * -1e9).astype(scores.dtype)
        return paddle.matmul(nn.functional.softmax(scores * is_seen.astype(x.dtype) + mask), x)


network = nn.Sequential(
    ("embed", nn.Linear(16, 16)), ("attention", Attention()), ("head", nn.Linear(16, 1))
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
