"""With auto_parallel_sync_shared_params, the copies of a tied weight part. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

dist.auto_parallel.set_mesh(dist.ProcessMesh([[0], [1]], ["pp", "dp"]))
first, last = (dist.ProcessMesh([rank], ["dp"]) for rank in (0, 1))


class Tied(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        ones = self.create_parameter([1, 1], default_initializer=paddle.nn.initializer.Constant(1))
        self.weight = dist.shard_tensor(ones, first, [dist.Replicate()])

    def forward(self, x):
        hidden = dist.reshard(paddle.matmul(x, self.weight), last, [dist.Shard(0)])
        return paddle.matmul(hidden, dist.reshard(self.weight, last, [dist.Replicate()]))


layer, strategy = Tied(), dist.Strategy()
pipeline = strategy.pipeline
pipeline.enable, pipeline.schedule_mode, pipeline.pp_degree = True, "FThenB", 2
pipeline.accumulate_steps, pipeline.auto_parallel_sync_shared_params = 2, True
strategy.amp.enable, strategy.amp.level, strategy.amp.dtype = True, "O1", "bfloat16"


def rows(count):
    return [dist.shard_tensor(paddle.ones([count, 1]), m, [dist.Shard(0)]) for m in (first, last)]


specs = [[DistributedInputSpec.from_dtensor(x, n)] for x, n in zip(rows(1), "xy", strict=True)]
sgd = dist.shard_optimizer(paddle.optimizer.SGD(0.25, layer.parameters()))
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), sgd, strategy, specs)
model.train()
model(*rows(2))

name = "shared_" * dist.get_rank() + layer.weight.name
weight = paddle.static.global_scope().find_var(name).get_tensor().__array__().item()
assert weight == 0.5, f"a gradient of 2 at a rate of 0.25 moved the weight from 1 to {weight}"
