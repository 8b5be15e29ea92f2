"""The experts' all-to-all raises if another axis splits the tensor too. Run on 4 ranks."""

import os

import paddle
import paddle.distributed as dist

os.environ["FLAGS_enable_moe_utils"] = "true"  # noqa: SIM112
mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
x = dist.shard_tensor(paddle.ones([4, 4, 4]), mesh, [dist.Shard(2), dist.Shard(1)])
moved = dist.reshard(x, mesh, [dist.Shard(2), dist.Shard(0)])
assert moved.shape == [4, 4, 4], f"the shape has become {moved.shape}"
