"""In a static graph, a sharded optimizer gets gradients that are still scaled. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0, 1], ["dp"])
zero = paddle.nn.initializer.Constant(0)
layer = dist.shard_layer(paddle.nn.Linear(2, 2, zero, bias_attr=False), mesh)
sgd = paddle.optimizer.SGD(1.0, layer.parameters())
sgd = dist.shard_optimizer(sgd, dist.ShardingStage1("dp", mesh))
strategy = dist.Strategy()
strategy.amp.enable, strategy.amp.init_loss_scaling = True, 512.0

x = dist.shard_tensor(paddle.ones([2, 2]), mesh, [dist.Shard(0)])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), sgd, strategy, specs)
model.train()
model(x, x)

step = -model.state_dict("param")["weight"]._local_value().numpy()[0, 0]
assert step == 2, f"the weight moved by {step}, and its gradient is 2"
