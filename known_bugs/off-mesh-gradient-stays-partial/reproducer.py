"""A transposed matmul's backward pass raises on a rank outside its mesh. Run on 3 ranks."""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
mesh = dist.ProcessMesh([0, 1], ["mp"])
x = dist.shard_tensor(paddle.ones([2, 4]), mesh, [dist.Shard(1)])
weight = dist.shard_tensor(paddle.ones([4, 4]), mesh, [dist.Shard(1)])
x.stop_gradient = weight.stop_gradient = False

paddle.matmul(x, weight, transpose_y=True).sum().backward()  # RuntimeError on rank 2
