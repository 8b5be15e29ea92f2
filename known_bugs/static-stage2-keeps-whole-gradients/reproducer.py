"""In a static graph under sharding stage 2, every rank holds a whole gradient. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0, 1], ["dp"])
layer = dist.shard_layer(paddle.nn.Linear(4, 1, bias_attr=False), mesh)
adamw = paddle.optimizer.AdamW(parameters=layer.parameters())
adamw = dist.shard_optimizer(adamw, dist.ShardingStage2("dp", mesh))
strategy = dist.Strategy()
strategy.gradient_merge.enable, strategy.gradient_merge.k_steps = True, 2

x = dist.shard_tensor(paddle.ones([2, 4]), mesh, [dist.Shard(0)])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), adamw, strategy, specs)
model.train()

total = model.dist_main_program().global_block().kwargs()[f"{layer.weight.name}@GRAD@MERGE"]
rows = total._local_shape[0]
assert rows == 2, f"between micro-batches, this rank holds {rows} of the gradient's 4 rows"
