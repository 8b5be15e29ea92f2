"""Distributed bf16 logits get an fp32 gradient from cross-entropy. Run on 1 rank."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0], ["x"])
weight = dist.shard_tensor(paddle.ones([2, 2], "bfloat16"), mesh, [dist.Replicate()])
weight.stop_gradient = False
labels = dist.shard_tensor(paddle.zeros([2], "int64"), mesh, [dist.Replicate()])

dtypes = []
with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
    logits = weight * 2
    logits.register_hook(lambda gradient: dtypes.append(gradient.dtype))
    loss = paddle.nn.functional.cross_entropy(logits, labels)
loss.backward()

assert dtypes == [paddle.bfloat16], dtypes
