"""Gradient merge clips the sum of the micro-batches, and then divides it. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0, 1], ["dp"])
zero = paddle.nn.initializer.Constant(0)
layer = dist.shard_layer(paddle.nn.Linear(1, 1, zero, bias_attr=False), mesh)
sgd = paddle.optimizer.SGD(1.0, layer.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
strategy = dist.Strategy()
strategy.gradient_merge.enable, strategy.gradient_merge.k_steps = True, 4

micro, x = (dist.shard_tensor(paddle.ones([n, 1]), mesh, [dist.Shard(0)]) for n in (2, 8))
specs = [[DistributedInputSpec.from_dtensor(micro, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), sgd, strategy, specs)
model.train()
model(x, x)

step = -model.state_dict("param")["weight"].numpy().item()
assert step == 1, f"a gradient of 2, clipped to 1, moved the weight by {step}"
