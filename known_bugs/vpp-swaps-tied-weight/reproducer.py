"""A static VPP pipeline receives a tied weight in place of an activation. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

dist.auto_parallel.set_mesh(dist.ProcessMesh([[0], [1]], ["pp", "dp"]))
stages, whole = [dist.ProcessMesh([rank], ["dp"]) for rank in (0, 1)], [dist.Replicate()]


class Chunk(paddle.nn.Layer):
    def __init__(self, value, mesh):
        super().__init__()
        start = paddle.nn.initializer.Constant(value)
        weight = self.create_parameter([1, 1], default_initializer=start)
        self.weight = dist.shard_tensor(weight, mesh, whole)

    def forward(self, x):
        return paddle.matmul(self.weight, x)


class Network(paddle.nn.LayerList):
    def forward(self, x):
        for index in range(4):
            x = self[index](dist.reshard(x, stages[index % 2], whole) if index else x)
        return paddle.matmul(x, dist.reshard(self[0].weight, stages[1], whole))


layer = Network(Chunk(value, stages[index % 2]) for index, value in enumerate([2, 3, 5, 7]))
strategy = dist.Strategy()
pipeline = strategy.pipeline
pipeline.enable, pipeline.schedule_mode, pipeline.pp_degree = True, "VPP", 2
pipeline.vpp_degree, pipeline.vpp_seg_method, pipeline.accumulate_steps = 2, "Chunk", 2


def rows(count):
    return [dist.shard_tensor(paddle.full([count, 1], 10.0), mesh, whole) for mesh in stages]


specs = [[DistributedInputSpec.from_dtensor(x, n)] for x, n in zip(rows(1), "xy", strict=True)]
sgd = dist.shard_optimizer(paddle.optimizer.SGD(0.25, layer.parameters()))
model = dist.to_static(layer, None, lambda out, y: (out + y).sum(), sgd, strategy, specs)
model.train()
losses = model(*rows(2))

if dist.get_rank() == 1:
    assert losses.tolist() == [4210] * 2, (
        f"the losses are {losses}, not 10 * 2 * 3 * 5 * 7 * 2 + 10"
    )
