"""Under stage 2 with master_grad, clear_grad leaves the gradient. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
layer = dist.shard_layer(paddle.nn.Linear(2, 2, bias_attr=False), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
paddle.amp.decorate(layer, optimizer, "O2", "bfloat16", master_grad=True)
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage2("dp", mesh))

for _ in range(2):
    optimizer.clear_grad()
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        layer(dist.shard_tensor(paddle.ones([2, 2]), mesh, [dist.Shard(0)])).sum().backward()

gradient = dist.unshard_dtensor(layer.weight.main_grad).tolist()
assert gradient == [[2, 2], [2, 2]], gradient  # 4: both batches
