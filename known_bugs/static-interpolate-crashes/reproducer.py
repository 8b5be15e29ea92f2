"""In a static graph, interpolating a distributed tensor ends the process. Run on 1 rank."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0], ["dp"])
upsample = paddle.nn.Upsample(scale_factor=2, mode="bilinear")
network = dist.shard_layer(paddle.nn.Sequential(paddle.nn.Conv2D(1, 1, 1), upsample), mesh)
optimizer = paddle.optimizer.SGD(parameters=network.parameters())

x = dist.shard_tensor(paddle.ones([2, 1, 2, 2]), mesh, [dist.Shard(0)])
network(x).sum().backward()  # dygraph mode works
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
model = dist.to_static(network, None, lambda out, y: out.sum() * y.sum(), optimizer, None, specs)
model.train()  # SIGSEGV
