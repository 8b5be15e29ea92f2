"""Under a schedule, the clip's norm counts a tied weight twice. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.pipelining.schedules import ScheduleFThenB
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage

dist.init_parallel_env()
rank, ones = dist.get_rank(), paddle.nn.initializer.Constant(1)
dist.auto_parallel.set_mesh(dist.ProcessMesh([[0], [1]], ["pp", "x"]))
group = dist.new_group([0, 1])
meshes = [dist.ProcessMesh([index], ["x"]) for index in (0, 1)]
layers = [dist.shard_layer(paddle.nn.Linear(1, 1, ones, bias_attr=False), mesh) for mesh in meshes]
other = dist.shard_layer(paddle.nn.Linear(1, 1, ones, bias_attr=False), meshes[1])
tied = [layer.weight for layer in layers]
own = [layers[0], paddle.nn.Sequential(other, layers[1])][rank]
stage = PipelineStage(own, rank, 2, group=group, shared_parameters=[{"params": tied}])
schedule = ScheduleFThenB(stage, 2, lambda output, _: output.sum())

ones = dist.shard_tensor(paddle.ones([2, 1]), meshes[rank], [dist.Replicate()])
schedule.step(ones) if rank == 0 else schedule.step(target=ones)

# The tied weight's gradient is 4, and the other's 2.
clipped = paddle.nn.ClipGradByGlobalNorm(1.0)([(p, p.grad) for p in own.parameters()])
square = (4 / clipped[-1][1].numpy().item()) ** 2
assert abs(square - 20) < 0.01, f"the clip took the squared norm to be {square:.0f}, not 20"
