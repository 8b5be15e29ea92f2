"""A deep copy of a split parameter has one shard. Run on 2 ranks."""

import copy

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["mp"])
weight = dist.shard_tensor(paddle.nn.Linear(2, 4).weight, mesh, [dist.Shard(1)])

clone = copy.deepcopy(weight)
assert clone.placements == [dist.Shard(1)], clone.placements
