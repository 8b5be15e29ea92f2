"""With tensor and pipeline parallelism, the clip's norm misses shards. Run on 4 ranks."""

import paddle
import paddle.distributed as dist

dist.auto_parallel.set_mesh(dist.ProcessMesh([[0, 1], [2, 3]], ["pp", "mp"]))
meshes = [dist.ProcessMesh(ranks, ["mp"]) for ranks in ([0, 1], [2, 3])]
ones = paddle.nn.initializer.Constant(1)

x = dist.shard_tensor(paddle.ones([1, 2]), meshes[0], [dist.Replicate()])
parameters = []
for mesh in meshes:
    layer = paddle.nn.Linear(2, 2, ones)
    layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)])
    layer.bias = dist.shard_tensor(layer.bias, mesh, [dist.Shard(0)])
    parameters += layer.parameters()
    x = dist.reshard(layer(dist.reshard(x, mesh, [dist.Replicate()])), mesh, [dist.Replicate()])
x.sum().backward()
print([parameter.grad.placements for parameter in parameters])

# The gradients are ten 2s and two 1s. The last two are the second stage's bias's.
clipped = paddle.nn.ClipGradByGlobalNorm(1.0)([(p, p.grad) for p in parameters])
own = clipped[0 if dist.get_rank() < 2 else 2][1]._local_value().numpy()
square = (2 / own[0, 0]) ** 2
assert abs(square - 42) < 0.01, f"this rank took the squared norm to be {square:.0f}, not 42"
