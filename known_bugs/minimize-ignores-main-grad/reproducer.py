"""With sharding stage 2 and master_grad, minimize never steps. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
zeros = paddle.nn.initializer.Constant(0)
layer = dist.shard_layer(paddle.nn.Linear(2, 2, zeros, bias_attr=False), mesh)
optimizer = paddle.optimizer.AdamW(1.0, parameters=layer.parameters())
paddle.amp.decorate(layer, optimizer, "O2", master_grad=True)
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage2("dp", mesh))

with paddle.amp.auto_cast(level="O2"):
    output = layer(dist.shard_tensor(paddle.ones([2, 2]), mesh, [dist.Shard(0)]))
loss = output.astype("float32").sum()
loss.backward()
optimizer.minimize(loss)

move = -layer.weight.numpy()[0, 0]
assert move == 1, f"the weight moved by {move}, and the learning rate is 1"
