"""mse_loss over uneven shards is the mean of the shards' means. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1])
x = dist.shard_tensor(paddle.to_tensor([1.0, 1.0, 4.0]), mesh, [dist.Shard(0)])
y = dist.shard_tensor(paddle.zeros([3]), mesh, [dist.Shard(0)])
loss = dist.unshard_dtensor(paddle.nn.functional.mse_loss(x, y)).item()
assert abs(loss - 6) < 1e-5, f"the loss is {loss}, not 6"
