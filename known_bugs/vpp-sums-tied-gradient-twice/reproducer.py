"""The interleaved schedule doubles a tied weight's gradient. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.pipelining.schedules import ScheduleVPP
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage

dist.init_parallel_env()
rank, ones = dist.get_rank(), paddle.nn.initializer.Constant(1)
dist.auto_parallel.set_mesh(dist.ProcessMesh([[0], [1]], ["pp", "x"]))
group = dist.new_group([0, 1])
meshes = [dist.ProcessMesh([index % 2], ["x"]) for index in range(4)]
layers = [dist.shard_layer(paddle.nn.Linear(1, 1, ones, bias_attr=False), mesh) for mesh in meshes]
tied = [layers[0].weight, layers[3].weight]
shared = [{"params": tied}]
stages = [
    PipelineStage(layers[index], index, 4, group=group, shared_parameters=shared)
    for index in (rank, rank + 2)
]
schedule = ScheduleVPP(stages, 2, lambda output, _: output.sum())

ones = dist.shard_tensor(paddle.ones([2, 1]), meshes[rank], [dist.Replicate()])
schedule.step(ones) if rank == 0 else schedule.step(target=ones)

gradient = tied[rank].grad.numpy().item()  # two rows, and two uses
assert gradient == 4, f"the tied weight's gradient is {gradient}, not 4"
