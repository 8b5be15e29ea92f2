"""dist.to_static raises on a distributed buffer that is not used. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle import nn

mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])
layer = nn.Linear(4, 4)
layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Replicate()])
layer.register_buffer("mask", dist.shard_tensor(paddle.ones([4]), mesh, [dist.Replicate()]))
data = paddle.io.TensorDataset([paddle.ones([4, 4]), paddle.ones([4, 4])])
loader = dist.shard_dataloader(paddle.io.DataLoader(data, batch_size=4), mesh, shard_dims="dp")
optimizer = dist.shard_optimizer(paddle.optimizer.SGD(0.1, layer.parameters()))
model = dist.to_static(layer, loader, nn.MSELoss(), optimizer)
model.train()
x, y = next(iter(loader()))
assert model(x, y) >= 0
