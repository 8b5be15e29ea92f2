"""Gradient merge gives Momentum the sum of the micro-batches, not their mean. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0, 1], ["dp"])
zero = paddle.nn.initializer.Constant(0)
layer = dist.shard_layer(paddle.nn.Linear(1, 1, zero, bias_attr=False), mesh)
optimizer = paddle.optimizer.Momentum(1.0, parameters=layer.parameters())
strategy = dist.Strategy()
merge = strategy.gradient_merge
merge.enable, merge.k_steps, merge.avg = True, 4, True

micro, x = (dist.shard_tensor(paddle.ones([n, 1]), mesh, [dist.Shard(0)]) for n in (2, 8))
specs = [[DistributedInputSpec.from_dtensor(micro, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), optimizer, strategy, specs)
model.train()
model(x, x)

step = -model.state_dict("param")["weight"].numpy().item()
assert step == 2, f"four gradients of 2 moved the weight by {step}"
