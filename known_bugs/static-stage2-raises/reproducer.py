"""A static graph with sharding stage 2 cannot be built under AMP. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0, 1], ["dp"])
zero = paddle.nn.initializer.Constant(0)
layer = dist.shard_layer(paddle.nn.Linear(2, 2, zero, bias_attr=False), mesh)
sgd = paddle.optimizer.SGD(1.0, layer.parameters())
sgd = dist.shard_optimizer(sgd, dist.ShardingStage2("dp", mesh))
strategy = dist.Strategy()
strategy.amp.enable = True

x = dist.shard_tensor(paddle.ones([2, 2]), mesh, [dist.Shard(0)])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), sgd, strategy, specs)
model.train()
