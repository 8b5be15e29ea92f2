"""Under sharding stage 3, the ranks' gradients are summed in half. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
layer = dist.shard_layer(paddle.nn.Linear(2, 1, bias_attr=False), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
paddle.amp.decorate(layer, optimizer, "O2", master_grad=True)
dist.shard_optimizer(optimizer, dist.ShardingStage3("dp", mesh))

x = dist.shard_tensor(paddle.to_tensor([[2048.0, 0.0], [1.0, 0.0]]), mesh, [dist.Shard(0)])
with paddle.amp.auto_cast(level="O2"):
    output = layer(x)
output.astype("float32").sum().backward()

total = getattr(layer.weight, "main_grad", layer.weight.grad).numpy()[0, 0]
assert total == 2049, f"the master gradient is {total}, not 2049"  # fp16 has no 2049
