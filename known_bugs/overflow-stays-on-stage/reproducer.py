"""An overflow on one pipeline stage never reaches the other. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

whole = [dist.Replicate()]
meshes = [dist.ProcessMesh([rank], ["x"]) for rank in (0, 1)]
layers = [dist.shard_layer(paddle.nn.Linear(2, 2, bias_attr=False), mesh) for mesh in meshes]
optimizer = dist.shard_optimizer(
    paddle.optimizer.SGD(0.1, parameters=[layer.weight for layer in layers])
)
scaler = dist.shard_scaler(paddle.amp.GradScaler(init_loss_scaling=4.0))

with paddle.amp.auto_cast():
    hidden = layers[0](dist.shard_tensor(paddle.ones([1, 2]), meshes[0], whole))
    loss = layers[1](dist.reshard(hidden, meshes[1], whole)).mean()
scaler.scale(loss).backward()

own = layers[dist.get_rank()].weight
if dist.get_rank() == 0:
    own.grad._local_value().add_(paddle.full([2, 2], float("inf")))
before = own._local_value().numpy()
scaler.step(optimizer)

assert (own._local_value().numpy() == before).all(), "this stage stepped, and the other skipped"
