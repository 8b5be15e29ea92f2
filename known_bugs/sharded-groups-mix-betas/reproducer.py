"""A sharded AdamW corrects a group's bias with another group's betas. Run on 1 rank."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0], ["dp"])
layer = dist.shard_layer(paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(0)), mesh)
groups = [{"params": [layer.weight]}, {"params": [layer.bias], "beta1": 0.5}]
optimizer = dist.shard_optimizer(paddle.optimizer.AdamW(1.0, parameters=groups))

layer(dist.shard_tensor(paddle.ones([1, 1]), mesh, [dist.Replicate()])).sum().backward()
optimizer.step()

move = -layer.bias.numpy().item()  # Adam's first step is as long as the learning rate
assert abs(move - 1) < 1e-3, f"the second group moved by {move:.3f}, not 1"
