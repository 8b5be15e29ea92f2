"""flatten of a tensor without elements ends the process with SIGFPE. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1])
x = dist.shard_tensor(paddle.zeros([0, 1]), mesh, [dist.Replicate()])
assert paddle.flatten(x).shape == [0]
