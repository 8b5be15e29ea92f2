"""The static VPP pass raises on two reduce-scatters of columns in a row. Run on 4 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

dist.auto_parallel.set_mesh(dist.ProcessMesh([[[0, 1]], [[2, 3]]], ["pp", "dp", "mp"]))
stages = [dist.ProcessMesh([ranks], ["dp", "mp"]) for ranks in ([0, 1], [2, 3])]
whole = [dist.Replicate()] * 2
rows, columns = ([dist.Replicate(), dist.Shard(dim)] for dim in (0, 1))


class Chunk(paddle.nn.Layer):
    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh
        self.weight = dist.shard_tensor(self.create_parameter([2, 2]), mesh, rows)

    def forward(self, x):
        first, second = paddle.matmul(x, self.weight), paddle.matmul(2 * x, self.weight)  # partial
        first, second = (dist.reshard(part, self.mesh, columns) for part in (first, second))
        return 2 * dist.reshard(first + second, self.mesh, whole)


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

ones = [dist.shard_tensor(paddle.ones([2, 2]), mesh, whole) for mesh in stages]
specs = [[DistributedInputSpec.from_dtensor(x, n)] for x, n in zip(ones, "xy", strict=True)]
sgd = dist.shard_optimizer(paddle.optimizer.SGD(0.25, layer.parameters()))
dist.to_static(layer, None, lambda out, y: (out * y).sum(), sgd, strategy, specs).train()
