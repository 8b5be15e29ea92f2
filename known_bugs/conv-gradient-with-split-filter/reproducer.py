"""A convolution's backward pass fails when one axis splits batch and filter. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
layer = paddle.nn.Conv2D(1, 4, 1, bias_attr=False)
layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(0)])  # as sharding stage 3 does
x = dist.shard_tensor(paddle.ones([4, 1, 1, 1]), mesh, [dist.Shard(0)])

layer(x).sum().backward()  # IndexError: The end row index is out of bound

assert layer.weight.grad.numpy().ravel().tolist() == [4, 4, 4, 4]
