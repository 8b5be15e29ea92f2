"""matmul raises if the columns of both inputs are split unevenly. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1])
x = dist.shard_tensor(paddle.ones([5, 7]), mesh, [dist.Shard(1)])
y = dist.shard_tensor(paddle.ones([7, 3]), mesh, [dist.Shard(1)])
product = dist.unshard_dtensor(paddle.matmul(x, y))
assert (product.numpy() == 7).all(), product
