"""The static VPP pass aborts on a split Linear with a bias. Run on 4 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

dist.auto_parallel.set_mesh(dist.ProcessMesh([[[0, 1]], [[2, 3]]], ["pp", "dp", "mp"]))
stages = [dist.ProcessMesh([ranks], ["dp", "mp"]) for ranks in ([0, 1], [2, 3])]
whole = [dist.Replicate()] * 2


class Chunk(paddle.nn.Linear):
    def __init__(self, mesh):
        super().__init__(2, 2)
        self.weight = dist.shard_tensor(self.weight, mesh, [dist.Replicate(), dist.Shard(1)])
        self.bias = dist.shard_tensor(self.bias, mesh, [dist.Replicate(), dist.Shard(0)])
        self.mesh = mesh

    def forward(self, x):
        return 2 * dist.reshard(super().forward(x), self.mesh, whole)


class Network(paddle.nn.LayerList):
    def forward(self, x):
        for index in range(4):
            x = self[index](dist.reshard(x, stages[index % 2], whole) if index else x)
        return x


layer = Network(Chunk(stages[index % 2]) for index in range(4))
strategy = dist.Strategy()
pipeline = strategy.pipeline
pipeline.enable, pipeline.schedule_mode, pipeline.pp_degree = True, "VPP", 2
pipeline.vpp_degree, pipeline.vpp_seg_method, pipeline.accumulate_steps = 2, "Chunk", 2

rows = [dist.shard_tensor(paddle.ones([2, 2]), mesh, whole) for mesh in stages]
specs = [[DistributedInputSpec.from_dtensor(x, n)] for x, n in zip(rows, "xy", strict=True)]
sgd = dist.shard_optimizer(paddle.optimizer.SGD(0.25, layer.parameters()))
dist.to_static(layer, None, lambda out, y: (out * y).sum(), sgd, strategy, specs).train()
