"""Stage 3 leaves a rank an empty shard, and that rank then skips the gather. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
layer = dist.shard_layer(paddle.nn.Linear(2, 1), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
dist.shard_optimizer(optimizer, dist.ShardingStage3("dp", mesh))

layer(dist.shard_tensor(paddle.ones([4, 2]), mesh, [dist.Shard(0)]))  # RuntimeError on rank 1
