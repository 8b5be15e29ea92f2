"""A static pipeline's clip counts both copies of a shared weight. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

dist.auto_parallel.set_mesh(dist.ProcessMesh([[0], [1]], ["pp", "dp"]))
first, last = (dist.ProcessMesh([rank], ["dp"]) for rank in (0, 1))
whole = [dist.Replicate()]


class Tied(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        ones = self.create_parameter([1, 1], default_initializer=paddle.nn.initializer.Constant(1))
        self.weight = dist.shard_tensor(ones, first, whole)

    def forward(self, x):
        hidden = dist.reshard(paddle.matmul(x, self.weight), last, whole)
        return paddle.matmul(hidden, dist.reshard(self.weight, last, whole))


layer, strategy = Tied(), dist.Strategy()
pipeline = strategy.pipeline
pipeline.enable, pipeline.schedule_mode, pipeline.pp_degree = True, "FThenB", 2
pipeline.accumulate_steps, pipeline.auto_parallel_sync_shared_params = 1, True
strategy.amp.enable, strategy.amp.level, strategy.amp.dtype = True, "O1", "bfloat16"

rows = [dist.shard_tensor(paddle.ones([1, 1]), mesh, whole) for mesh in (first, last)]
specs = [[DistributedInputSpec.from_dtensor(x, n)] for x, n in zip(rows, "xy", strict=True)]
clip = paddle.nn.ClipGradByGlobalNorm(1.0)
sgd = dist.shard_optimizer(paddle.optimizer.SGD(1.0, layer.parameters(), grad_clip=clip))
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), sgd, strategy, specs)
model.train()
model(*rows)

name = "shared_" * dist.get_rank() + layer.weight.name
step = 1 - paddle.static.global_scope().find_var(name).get_tensor().__array__().item()
assert abs(step - 1) < 1e-3, f"a gradient of 2, under a clip at 1, has moved the weight by {step}"
