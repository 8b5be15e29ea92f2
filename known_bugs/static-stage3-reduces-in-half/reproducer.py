"""A static graph under stage 3 sums gradients in half, despite master_grad. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0, 1], ["dp"])
layer = dist.shard_layer(paddle.nn.Linear(2, 2, bias_attr=False), mesh)
adamw = paddle.optimizer.AdamW(parameters=layer.parameters())
paddle.amp.decorate(layer, adamw, "O2", "bfloat16")
adamw = dist.shard_optimizer(adamw, dist.ShardingStage3("dp", mesh))
strategy = dist.Strategy()
strategy.amp.enable, strategy.amp.level, strategy.amp.dtype = True, "O2", "bfloat16"
strategy.amp.use_master_grad = True

x = dist.shard_tensor(paddle.ones([4, 2]), mesh, [dist.Shard(0)])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), adamw, strategy, specs)
model.train()

ops = model.dist_main_program().global_block().ops
dtypes = [op.result(0).dtype.name for op in ops if "reduce_scatter" in op.name()]
assert set(dtypes) == {"FLOAT32"}, f"the ranks' gradients are summed in {dtypes}"
