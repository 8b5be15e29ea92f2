"""Context parallelism's all-to-all raises on heads that another axis has split. Run on 4 ranks."""

import paddle
import paddle.distributed as dist


class Core(paddle.nn.Layer):
    def forward(self, q, k, v):
        return q * k * v


mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["mp", "sep"])
core = Core()
dist.ContextParallel("all2all").apply(core, mesh)
heads = dist.shard_tensor(paddle.ones([1, 4, 4, 2]), mesh, [dist.Shard(2), dist.Shard(1)])
assert core(heads, heads, heads).placements == heads.placements
