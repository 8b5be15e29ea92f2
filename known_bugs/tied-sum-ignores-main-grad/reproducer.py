"""A schedule raises on a tied weight under stage 2 with master_grad. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.pipelining.schedules import ScheduleFThenB
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage

dist.init_parallel_env()
rank, ones = dist.get_rank(), paddle.nn.initializer.Constant(1)
dist.auto_parallel.set_mesh(dist.ProcessMesh([[0], [1]], ["pp", "dp"]))
group = dist.new_group([0, 1])
meshes = [dist.ProcessMesh([index], ["dp"]) for index in (0, 1)]
layers = [dist.shard_layer(paddle.nn.Linear(1, 1, ones, bias_attr=False), mesh) for mesh in meshes]
tied = [layer.weight for layer in layers]
optimizer = paddle.optimizer.AdamW(parameters=tied)
paddle.amp.decorate(layers, optimizer, "O2", master_grad=True)
dist.shard_optimizer(optimizer, dist.ShardingStage2("dp", meshes[0]))
stage = PipelineStage(layers[rank], rank, 2, group=group, shared_parameters=[{"params": tied}])
schedule = ScheduleFThenB(stage, 2, lambda output, _: output.sum())

ones = dist.shard_tensor(paddle.ones([2, 1]), meshes[rank], [dist.Replicate()])
with paddle.amp.auto_cast(level="O2"):  # RuntimeError: Tensor holds no memory
    schedule.step(ones) if rank == 0 else schedule.step(target=ones)

gradient = getattr(tied[rank], "main_grad", tied[rank].grad)
assert gradient.numpy().item() == 4  # two rows, and two uses
