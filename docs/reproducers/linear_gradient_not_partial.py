"""With a bias, each data-parallel rank computes the whole batch's gradient. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
layer = dist.shard_layer(paddle.nn.Linear(1, 1), mesh)
paddle.amp.decorate(layer, level="O2", master_grad=True)

# The ranks' own fp16 gradients are 2048 (2049, rounded) and 1. Their sum is 2049 in fp32 and 2048
# in fp16. Only a rank that has gathered all four rows can find 2050.
x = dist.shard_tensor(paddle.to_tensor([[2048.0], [1.0], [1.0], [0.0]]), mesh, [dist.Shard(0)])
with paddle.amp.auto_cast(level="O2"):
    output = layer(x)
output.astype("float32").sum().backward()

gradient = layer.weight.grad
total = gradient.numpy().item()
assert total == 2049, f"the master gradient is {total}, not 2049, and {gradient.placements}"
