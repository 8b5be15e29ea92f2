"""shard_layer gives a bias one placement on a 2-D mesh, so lazy init raises. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([[0, 1]], ["dp", "mp"])
with paddle.LazyGuard():
    layer = paddle.nn.Linear(2, 2)
dist.shard_layer(layer, mesh)

print(layer.bias.placements)
layer.bias.initialize()  # IndexError in determinate_rng

assert len(layer.bias.placements) == mesh.ndim
