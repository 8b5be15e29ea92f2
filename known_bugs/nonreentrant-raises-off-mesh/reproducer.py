"""recompute(use_reentrant=False) raises on a rank outside the layer's mesh. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import recompute

mesh = dist.ProcessMesh([0], ["x"])
layer = dist.shard_layer(paddle.nn.Linear(2, 2, bias_attr=False), mesh)
x = dist.shard_tensor(paddle.ones([1, 2]), mesh, [dist.Replicate()])

recompute(layer, x, use_reentrant=False).sum().backward()  # OSError on rank 1

if dist.get_rank() == 0:
    assert (layer.weight.grad.numpy() == 1).all()
