"""In a static graph, the loss scale never falls below 1. Run on 1 rank."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0], ["dp"])
zero = paddle.nn.initializer.Constant(0)
layer = dist.shard_layer(paddle.nn.Linear(1, 1, zero, bias_attr=False), mesh)
sgd = dist.shard_optimizer(paddle.optimizer.SGD(1.0, layer.parameters()))
strategy = dist.Strategy()
amp = strategy.amp
amp.enable, amp.init_loss_scaling, amp.decr_every_n_nan_or_inf, amp.decr_ratio = True, 1.0, 1, 0.5

x = dist.shard_tensor(paddle.full([1, 1], 256.0), mesh, [dist.Replicate()])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), sgd, strategy, specs)
model.train()
for _ in range(2):  # the gradient of 65536 overflows at a scale of 1, and fits at 0.5
    model(x, x)

step = -model.state_dict("param")["weight"]._local_value().item()
assert step == 65536, f"the weight moved by {step}, so the second step was skipped too"
