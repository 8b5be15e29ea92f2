"""dist.to_static clips a parameter that has need_clip=False. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle import nn

mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])
layer = nn.Linear(1, 1, paddle.ParamAttr("w", nn.initializer.Constant(0), need_clip=False), False)
layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Replicate()])
data = paddle.io.TensorDataset([paddle.ones([4, 1]), paddle.ones([4, 1])])
loader = dist.shard_dataloader(paddle.io.DataLoader(data, batch_size=4), mesh, shard_dims="dp")
optimizer = paddle.optimizer.SGD(1.0, layer.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5))
model = dist.to_static(layer, loader, nn.MSELoss(), dist.shard_optimizer(optimizer))
model.train()
model(*next(iter(loader())))
weight = model.state_dict("param")["weight"].item()
assert weight == 2, f"the gradient is -2, and the weight moved by {weight}"
