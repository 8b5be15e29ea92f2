"""recompute dies on a tuple of distributed parameters. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import recompute

layer = dist.shard_layer(paddle.nn.Linear(2, 2), dist.ProcessMesh([0, 1], ["dp"]))
recompute(lambda weights: weights[0] * 2, (layer.weight,)).sum().backward()  # SIGSEGV
