"""The area of a box, in pixels, overflows in an IoU."""

import paddle
from paddle import nn


class Iou(nn.Layer):
    def forward(self, x):
        sides = 600 * nn.functional.sigmoid(x)
        width, height = sides, sides.flip(-1)
        area = width * height
        overlap = width.clip(max=250) * height.clip(max=250)
        return overlap / (area + 62_500 - overlap)


network = nn.Sequential(("embed", nn.Linear(16, 16)), ("iou", Iou()), ("head", nn.Linear(16, 1)))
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
