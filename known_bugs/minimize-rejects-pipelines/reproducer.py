"""minimize raises when the parameters are on two pipeline stages. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

whole = [dist.Replicate()]
meshes = [dist.ProcessMesh([rank], ["x"]) for rank in (0, 1)]
layers = [dist.shard_layer(paddle.nn.Linear(2, 2, bias_attr=False), mesh) for mesh in meshes]
optimizer = dist.shard_optimizer(
    paddle.optimizer.SGD(0.1, parameters=[layer.weight for layer in layers])
)

hidden = layers[0](dist.shard_tensor(paddle.ones([1, 2]), meshes[0], whole))
loss = layers[1](dist.reshard(hidden, meshes[1], whole)).mean()
loss.backward()
optimizer.minimize(loss)  # ValueError: ... has different mesh
