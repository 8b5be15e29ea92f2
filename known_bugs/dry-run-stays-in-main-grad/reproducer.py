"""A schedule's shape-inference pass stays in main_grad. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.pipelining.schedules import ScheduleFThenB
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage

dist.init_parallel_env()
rank, ones = dist.get_rank(), paddle.nn.initializer.Constant(1)
dist.auto_parallel.set_mesh(dist.ProcessMesh([[0], [1]], ["pp", "dp"]))
group = dist.new_group([0, 1])
mesh = dist.ProcessMesh([rank], ["dp"])
layer = dist.shard_layer(paddle.nn.Linear(1, 1, ones), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
paddle.amp.decorate(layer, optimizer, "O2", master_grad=True)
dist.shard_optimizer(optimizer, dist.ShardingStage2("dp", mesh))
stage = PipelineStage(layer, rank, 2, group=group)
schedule = ScheduleFThenB(stage, 2, lambda output, _: output.sum())

ones = dist.shard_tensor(paddle.ones([2, 1]), mesh, [dist.Replicate()])
with paddle.amp.auto_cast(level="O2"):
    schedule.step(ones) if rank == 0 else schedule.step(target=ones)

gradient = getattr(layer.bias, "main_grad", layer.bias.grad).numpy().item()  # two rows
assert gradient == 2, f"the bias's gradient is {gradient}, not 2"
