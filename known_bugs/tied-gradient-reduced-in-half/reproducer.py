"""A tied weight's gradient is all-reduced in fp16, in spite of master_grad. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
embed, head = paddle.nn.Embedding(1, 1), paddle.nn.Linear(1, 1, bias_attr=False)
head.weight = dist.shard_layer(embed, mesh).weight
paddle.amp.decorate(paddle.nn.LayerList([embed, head]), level="O2", master_grad=True)

# The ranks' gradients are 2048 and 1. Their sum needs 12 bits, and fp16 has 11.
ids, x = (
    dist.shard_tensor(paddle.to_tensor(rows), mesh, [dist.Shard(0)])
    for rows in ([0, 0], [[2047.0], [0.0]])
)
with paddle.amp.auto_cast(level="O2"):
    output = embed(ids) + head(x)
output.astype("float32").sum().backward()

gradient = embed.weight.grad
total = gradient.numpy().item()
assert total == 2049, f"the master gradient is {total}, not 2049, and {gradient.placements}"
