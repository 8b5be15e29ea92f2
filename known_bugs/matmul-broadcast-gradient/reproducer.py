"""A matmul's input that is broadcast along a split dim gets a wrong gradient. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["mp"])
experts = dist.shard_tensor(paddle.to_tensor([[[1.0]], [[2.0]]]), mesh, [dist.Shard(0)])

for shape in ([1, 1], [1, 1, 1]):  # without the leading dim it is right
    x = dist.shard_tensor(paddle.create_parameter(shape, "float32"), mesh, [dist.Replicate()])
    paddle.matmul(x, experts).sum().backward()

    gradient = x.grad.numpy().item()
    assert gradient == 3, f"the gradient for shape {shape} is {gradient}, not 3"
