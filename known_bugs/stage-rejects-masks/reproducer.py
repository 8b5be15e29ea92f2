"""A stage that returns a mask beside its output raises. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.pipelining.schedules import Schedule1F1B
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage


class Stage(paddle.nn.LayerNorm):
    def forward(self, x, mask=None):
        output = super().forward(x)
        return (output, (x > 0).astype("float32")) if mask is None else output * mask


rank = dist.get_rank()
dist.auto_parallel.set_mesh(dist.ProcessMesh([[0], [1]], ["pp", "dp"]))
mesh = dist.ProcessMesh([rank], ["dp"])
stage = PipelineStage(dist.shard_layer(Stage(2), mesh), rank, 2, group=dist.new_group([0, 1]))
rows = dist.shard_tensor(paddle.ones([2, 2]), mesh, [dist.Replicate()])

schedule = Schedule1F1B(stage, 2, paddle.nn.MSELoss())
schedule.step(*[] if rank else [rows], target=rows)  # AssertionError on rank 0
