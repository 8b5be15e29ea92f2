"""tile's gradient is wrong if it is split along a new dim. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1])
x = dist.shard_tensor(paddle.ones([4]), mesh, [dist.Replicate()], stop_gradient=False)
gradient = paddle.arange(1.0, 9.0).reshape([2, 4])
paddle.tile(x, [2, 1]).backward(dist.shard_tensor(gradient, mesh, [dist.Shard(0)]))
got = dist.unshard_dtensor(x.grad).tolist()
assert got == [6, 8, 10, 12], got
