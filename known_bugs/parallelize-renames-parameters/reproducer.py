"""After dist.parallelize, apply_decay_param_fun matches no parameter. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
model = paddle.nn.Sequential(paddle.nn.Linear(2, 2, paddle.nn.initializer.Constant(1)))
decayed = [p.name for p in model.parameters() if p.ndim > 1]  # as AdamW's users do
optimizer = paddle.optimizer.AdamW(
    0.5,
    parameters=model.parameters(),
    weight_decay=1.0,
    apply_decay_param_fun=lambda name: name in decayed,
)
model, optimizer = dist.parallelize(model, optimizer, mesh, {"dp_config": {"sharding_level": 0}})

x = dist.shard_tensor(paddle.zeros([2, 2]), mesh, [dist.Shard(0)])
model(x).sum().backward()  # the weight's gradient is zero, so only decay moves it
optimizer.step()

weight = model[0].weight
assert weight.numpy()[0, 0] == 0.5, f"{weight.name} was not decayed: it is not in {decayed}"
