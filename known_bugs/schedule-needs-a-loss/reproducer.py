"""A schedule without a loss function raises. Run on 1 rank."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.pipelining.schedules import ScheduleFThenB
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage

dist.auto_parallel.set_mesh(dist.ProcessMesh([[0]], ["pp", "dp"]))
schedule = ScheduleFThenB(PipelineStage(paddle.nn.Linear(1, 1), 0, 1), 2)
schedule.step(paddle.ones([2, 1]), return_output=True)  # TypeError
