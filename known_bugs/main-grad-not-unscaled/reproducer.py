"""With sharding stage 2 and master_grad, gradients are never unscaled. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
zeros = paddle.nn.initializer.Constant(0)
layer = dist.shard_layer(paddle.nn.Linear(2, 2, zeros, bias_attr=False), mesh)
optimizer = paddle.optimizer.AdamW(beta1=0.0, parameters=layer.parameters())
paddle.amp.decorate(layer, optimizer, "O2", master_grad=True)
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage2("dp", mesh))
scaler = dist.shard_scaler(paddle.amp.GradScaler(init_loss_scaling=512.0))

with paddle.amp.auto_cast(level="O2"):
    output = layer(dist.shard_tensor(paddle.ones([2, 2]), mesh, [dist.Shard(0)]))
scaler.scale(output.astype("float32").sum()).backward()
scaler.step(optimizer)

[moment] = (value for name, value in optimizer.state_dict().items() if "moment1" in name)
gradient = moment.numpy()[0, 0]
assert gradient == 2, f"the optimizer got a gradient of {gradient}, not 2"
