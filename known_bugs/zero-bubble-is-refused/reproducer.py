"""dist.to_static refuses the zero-bubble schedules. Run on 1 rank."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0], ["pp"])
layer = dist.shard_layer(paddle.nn.Linear(4, 4, bias_attr=False), mesh)
sgd = paddle.optimizer.SGD(parameters=layer.parameters())
strategy = dist.Strategy()
strategy.pipeline.enable, strategy.pipeline.schedule_mode = True, "ZBH1"

x = dist.shard_tensor(paddle.ones([2, 4]), mesh, [dist.Replicate()])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
dist.to_static(layer, None, lambda out, y: (out * y).sum(), sgd, strategy, specs).train()
