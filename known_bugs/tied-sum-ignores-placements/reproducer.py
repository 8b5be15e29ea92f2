"""A schedule adds a tied weight's partial gradient to a replicated one. Run on 4 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.pipelining.schedules import ScheduleFThenB
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage

dist.init_parallel_env()
rank, ones = dist.get_rank(), paddle.nn.initializer.Constant(1)
dist.auto_parallel.set_mesh(dist.ProcessMesh([[0, 1], [2, 3]], ["pp", "mp"]))
group = [dist.new_group([index, index + 2]) for index in (0, 1)][rank % 2]
meshes = [dist.ProcessMesh(ranks, ["mp"]) for ranks in ([0, 1], [2, 3])]
layers = [dist.shard_layer(paddle.nn.Linear(1, 1, ones, bias_attr=False), mesh) for mesh in meshes]
tied = [layer.weight for layer in layers]
# As under sequence parallelism, the second stage splits its input, so its gradient is partial.
layers[1].register_forward_pre_hook(lambda _, x: dist.reshard(x[0], meshes[1], [dist.Shard(1)]))
index = rank // 2
stage = PipelineStage(layers[index], index, 2, group=group, shared_parameters=[{"params": tied}])
schedule = ScheduleFThenB(stage, 2, lambda output, _: output.sum())

ones = dist.shard_tensor(paddle.ones([2, 2, 1]), meshes[index], [dist.Replicate()])
schedule.step(ones) if index == 0 else schedule.step(target=ones)

gradient = tied[index].grad.numpy().item()  # four positions, and two uses
assert gradient == 8, f"this copy's gradient is {gradient}, not 8"
