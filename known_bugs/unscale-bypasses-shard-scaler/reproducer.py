"""GradScaler.unscale_ raises on distributed gradients. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
layer = dist.shard_layer(paddle.nn.Linear(2, 2, bias_attr=False), mesh)
optimizer = dist.shard_optimizer(paddle.optimizer.SGD(0.1, parameters=layer.parameters()))
scaler = dist.shard_scaler(paddle.amp.GradScaler(init_loss_scaling=4.0))

with paddle.amp.auto_cast():
    loss = layer(dist.shard_tensor(paddle.ones([2, 2]), mesh, [dist.Shard(0)])).sum()
scaler.scale(loss).backward()
scaler.unscale_(optimizer)  # SystemError: Unrecognized egr::EagerVariable type

assert (layer.weight.grad.numpy() == 2).all()
