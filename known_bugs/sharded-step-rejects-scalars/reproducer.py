"""shard_optimizer raises on a parameter without dims, such as a temperature. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
temperature = dist.shard_tensor(paddle.create_parameter([], "float32"), mesh, [dist.Replicate()])
optimizer = dist.shard_optimizer(paddle.optimizer.AdamW(parameters=[temperature]))

(2 * temperature).backward()
optimizer.step()  # IndexError
