"""Under LazyGuard, Xavier takes its fans from the local shard. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["mp"])
with paddle.LazyGuard():
    layer = paddle.nn.Linear(8, 1024, bias_attr=False)
layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)])
layer.weight.initialize()

spread, wanted = layer.weight.numpy().std(), (2 / (8 + 1024)) ** 0.5
assert abs(spread / wanted - 1) < 0.05, f"the weights' spread is {spread:.3f}, not {wanted:.3f}"
