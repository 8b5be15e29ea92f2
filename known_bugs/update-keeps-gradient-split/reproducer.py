"""A step leaves a replicated parameter split as its gradient was. Run on 4 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
dist.auto_parallel.set_mesh(mesh)
whole = [dist.Replicate(), dist.Replicate()]
weight = dist.shard_tensor(paddle.create_parameter([4, 4], "float32"), mesh, whole)
optimizer = paddle.optimizer.AdamW(0.1, parameters=[weight])
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))

# Sequence parallelism: the rows are split over dp, and the sequence over mp.
x = dist.shard_tensor(paddle.ones([2, 2, 4]), mesh, [dist.Shard(0), dist.Shard(1)])
paddle.matmul(x, weight, transpose_y=True).sum().backward()
optimizer.step()

assert weight.placements == whole, f"the parameter is now {weight.placements}"
