"""shard_scaler hangs when each expert lives on a sub-mesh. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import moe_global_mesh_tensor, moe_sub_mesh_tensors

mesh = dist.ProcessMesh([[0, 1]], ["dp", "mp"])
submeshes = [dist.ProcessMesh([[rank]], ["dp", "mp"]) for rank in (0, 1)]
shared, *experts = (
    dist.shard_layer(paddle.nn.Linear(2, 2, bias_attr=False), own) for own in (mesh, *submeshes)
)
weights = [layer.weight for layer in (shared, *experts)]
optimizer = dist.shard_optimizer(paddle.optimizer.SGD(0.1, parameters=weights))
scaler = dist.shard_scaler(paddle.amp.GradScaler(init_loss_scaling=4.0))

by_expert = [dist.Replicate(), dist.Shard(0)]
with paddle.amp.auto_cast():
    tokens = shared(dist.shard_tensor(paddle.ones([2, 2]), mesh, by_expert))
    parts = moe_sub_mesh_tensors(tokens, mesh, 1, by_expert)
    outputs = [expert(part) for expert, part in zip(experts, parts, strict=True)]
    loss = moe_global_mesh_tensor(outputs, mesh, by_expert, 1).mean()
scaler.scale(loss).backward()

print("entering scaler.step", flush=True)
scaler.step(optimizer)
print("left it")
