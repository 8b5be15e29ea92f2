"""Under sharding stage 2, every rank still holds a whole gradient. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
layer = dist.shard_layer(paddle.nn.Linear(4, 1, bias_attr=False), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
dist.shard_optimizer(optimizer, dist.ShardingStage2("dp", mesh))

layer(dist.shard_tensor(paddle.ones([2, 4]), mesh, [dist.Shard(0)])).sum().backward()

rows = layer.weight.grad._local_value().shape[0]
assert rows == 2, f"this rank holds {rows} of the gradient's 4 rows"
