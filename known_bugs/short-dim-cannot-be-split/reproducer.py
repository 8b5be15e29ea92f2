"""Sharding stage 1 raises on a bias of five elements. Run on 4 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1, 2, 3], ["dp"])
dist.auto_parallel.set_mesh(mesh)
layer = dist.shard_layer(paddle.nn.LayerNorm(5), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))

(layer.weight + layer.bias).sum().backward()
optimizer.step()  # ValueError on the last rank, whose part would be [6:5]
