"""Stage 3 raises on a gradient that is partial over two mesh axes. Run on 4 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "sep"])
dist.auto_parallel.set_mesh(mesh)
layer = dist.shard_layer(paddle.nn.Linear(4, 4, bias_attr=False), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage3("dp", mesh))

x = dist.shard_tensor(paddle.ones([2, 2, 4]), mesh, [dist.Shard(0), dist.Shard(1)])
layer(x).sum().backward()
print(layer.weight.grad.placements)  # partial over dp, and split over sep
optimizer.step()  # NotImplementedError
