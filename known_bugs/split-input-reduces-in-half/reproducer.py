"""A norm's gradient is all-reduced in fp16 when its input is split. Run on 4 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
model = paddle.nn.Embedding(2, 2)
model.weight.set_value(paddle.to_tensor([[2048.0, 2048.0], [1.0, 1.0]]))
model.weight = dist.shard_tensor(model.weight, mesh, [dist.Replicate(), dist.Shard(1)])
model.gain = dist.shard_tensor(model.create_parameter([2]), mesh, [dist.Replicate()] * 2)
paddle.amp.decorate(model, level="O2", master_grad=True)

# The data-parallel ranks' gradients are 2048 and 1. Their sum needs 12 bits, and fp16 has 11.
ids = dist.shard_tensor(paddle.to_tensor([0, 1]), mesh, [dist.Shard(0), dist.Replicate()])
with paddle.amp.auto_cast(level="O2"):
    output = model(ids) * model.gain
output.astype("float32").sum().backward()

gradient = model.gain.grad
total = gradient.numpy()[0]
assert total == 2049, f"the master gradient is {total}, not 2049, and {gradient.placements}"
