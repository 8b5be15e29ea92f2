"""Gradient merge adds up a split Linear's gradient in half, despite master_grad. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0, 1], ["mp"])
layer = paddle.nn.Linear(2, 2)
layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)])
layer.bias = dist.shard_tensor(layer.bias, mesh, [dist.Shard(0)])
adamw = paddle.optimizer.AdamW(parameters=layer.parameters())
paddle.amp.decorate(layer, adamw, "O2", "bfloat16")
strategy = dist.Strategy()
strategy.amp.enable, strategy.amp.level, strategy.amp.dtype = True, "O2", "bfloat16"
strategy.amp.use_master_grad = True
strategy.gradient_merge.enable, strategy.gradient_merge.k_steps = True, 4

x = dist.shard_tensor(paddle.ones([2, 2]), mesh, [dist.Replicate()])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), adamw, strategy, specs)
model.train()

sums = model.dist_main_program().global_block().kwargs()
dtypes = {name: value.dtype.name for name, value in sums.items()}
assert set(dtypes.values()) == {"FLOAT32"}, f"the micro-batches are summed in {dtypes}"
