"""local_map raises without in_placements. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

rows = dist.shard_tensor(paddle.ones([2]), dist.ProcessMesh([0, 1], ["dp"]), [dist.Shard(0)])
dist.local_map(paddle.abs, [[dist.Shard(0)]])(rows)  # UnboundLocalError
