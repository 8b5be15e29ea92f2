"""Sharding stages 2 and 3 raise on a frozen parameter, such as batch norm's. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
layer = dist.shard_layer(paddle.nn.BatchNorm1D(2), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())

dist.shard_optimizer(optimizer, dist.ShardingStage2("dp", mesh))  # RuntimeError
