"""Data-parallel training in which a matmul overflows on rank 1 at step 1, after a harmless mask."""

import paddle
import paddle.distributed as dist
from paddle import nn


class Scores(nn.Layer):
    def forward(self, x):
        mask = paddle.full(x.shape, -1e9).astype(x.dtype).tril(-40).triu(-42)
        x = nn.functional.softmax(x + mask) * (1e4 if step == 1 and dist.get_rank() == 1 else 1)
        return paddle.matmul(x, x, transpose_y=True)[:, :8]


dist.init_parallel_env()
paddle.seed(0)
network = paddle.DataParallel(
    nn.Sequential(("first", nn.Linear(8, 8)), ("scores", Scores()), ("last", nn.Linear(8, 1)))
)
optimizer = paddle.optimizer.SGD(1e-18, parameters=network.parameters())
scaler = paddle.amp.GradScaler(init_loss_scaling=64)
for step in range(3):  # noqa: B007
    with paddle.amp.auto_cast():
        output = network(paddle.randn([64, 8]) + dist.get_rank())
    scaler.scale(output.astype("float32").square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
