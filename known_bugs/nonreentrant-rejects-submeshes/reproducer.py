"""moe_sub_mesh_tensors raises inside recompute(use_reentrant=False). Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import moe_global_mesh_tensor, moe_sub_mesh_tensors
from paddle.distributed.fleet.utils import recompute

mesh, placements = dist.ProcessMesh([[0, 1]], ["dp", "mp"]), [dist.Replicate(), dist.Shard(0)]
x = dist.shard_tensor(paddle.ones([2, 2]), mesh, placements, stop_gradient=False)


def experts(x):
    parts = moe_sub_mesh_tensors(x, mesh, 1, placements)
    return moe_global_mesh_tensor(parts, mesh, placements, 1)


assert experts(x).shape == [2, 2]
assert recompute(experts, x, use_reentrant=False).shape == [2, 2]
