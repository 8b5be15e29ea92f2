"""A static pipeline adds a partial gradient of a shared weight to a whole one. Run on 4 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

dist.auto_parallel.set_mesh(dist.ProcessMesh([[0, 1], [2, 3]], ["pp", "mp"]))
first, last = (dist.ProcessMesh(ranks, ["mp"]) for ranks in ([0, 1], [2, 3]))
whole, rows = [dist.Replicate()], [dist.Shard(0)]


class Tied(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        ones = self.create_parameter([1, 1], default_initializer=paddle.nn.initializer.Constant(1))
        self.weight = dist.shard_tensor(ones, first, whole)

    def forward(self, x):
        hidden = dist.reshard(dist.reshard(paddle.matmul(x, self.weight), last, whole), last, rows)
        return paddle.matmul(hidden, dist.reshard(self.weight, last, whole))


layer, strategy = Tied(), dist.Strategy()
pipeline = strategy.pipeline
pipeline.enable, pipeline.schedule_mode, pipeline.pp_degree = True, "FThenB", 2
pipeline.accumulate_steps, pipeline.auto_parallel_sync_shared_params = 1, True

ones = [dist.shard_tensor(paddle.ones([2, 1]), mesh, whole) for mesh in (first, last)]
specs = [[DistributedInputSpec.from_dtensor(x, n)] for x, n in zip(ones, "xy", strict=True)]
sgd = dist.shard_optimizer(paddle.optimizer.SGD(1.0, layer.parameters()))
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), sgd, strategy, specs)
model.train()
model(*ones)

name = "shared_" * (dist.get_rank() // 2) + layer.weight.name
step = 1 - paddle.static.global_scope().find_var(name).get_tensor().__array__().item()
assert step == 4, f"the weight moved by {step}, and its gradient is 4"
