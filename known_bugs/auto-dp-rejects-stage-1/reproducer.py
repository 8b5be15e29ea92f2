"""Under enable_auto_dp, a step of stage 1 raises. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
dist.enable_auto_dp()
layer = dist.shard_layer(paddle.nn.LayerNorm(2), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))

layer.weight.sum().backward()
optimizer.step()  # AssertionError
