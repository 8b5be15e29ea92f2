"""In a static graph, fp16 and fp32 gradients together end in a segfault. Run on 1 rank."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0], ["dp"])
network = paddle.nn.Sequential(paddle.nn.Linear(4, 4, bias_attr=False), paddle.nn.LayerNorm(4))
dist.shard_layer(network, mesh)
optimizer = paddle.optimizer.AdamW(parameters=network.parameters())
paddle.amp.decorate(network, optimizer, "O2", "float16")  # it keeps the norm in fp32
strategy = dist.Strategy()
strategy.amp.enable, strategy.amp.level, strategy.amp.dtype = True, "O2", "float16"

x = dist.shard_tensor(paddle.ones([2, 4]), mesh, [dist.Replicate()])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
optimizer = dist.shard_optimizer(optimizer)
dist.to_static(network, None, lambda out, y: (out * y).sum(), optimizer, strategy, specs).train()
