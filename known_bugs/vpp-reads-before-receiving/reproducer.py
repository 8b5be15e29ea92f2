"""VPP gives a wrong loss with one micro-batch. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.pipelining.schedules import ScheduleVPP
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage

rank, group = dist.get_rank(), dist.new_group([0, 1])
dist.auto_parallel.set_mesh(dist.ProcessMesh([[0], [1]], ["pp", "dp"]))
layers = [paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(2.0)) for _ in range(2)]
stages = [PipelineStage(layer, 2 * n + rank, 4, group=group) for n, layer in enumerate(layers)]
schedule, losses = ScheduleVPP(stages, 1, lambda output, _: output.sum()), []
x = paddle.full([1, 1], 1234.0)
schedule.step(*[] if rank else [x], target=x, losses=losses)
assert [loss.item() for loss in losses] == [16 * 1234] * rank, losses
