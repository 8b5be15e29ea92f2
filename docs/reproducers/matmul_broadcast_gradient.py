"""A matmul's input that is broadcast along a split dim gets a wrong gradient. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["mp"])
x = paddle.nn.Layer().create_parameter([1, 1, 1])
x = dist.shard_tensor(x, mesh, [dist.Replicate()])
experts = dist.shard_tensor(paddle.to_tensor([[[1.0]], [[2.0]]]), mesh, [dist.Shard(0)])

paddle.matmul(x, experts).sum().backward()

gradient = x.grad.numpy().ravel().tolist()
assert gradient == [3], f"the gradient is {gradient}, not [3], and {x.grad.placements}"
