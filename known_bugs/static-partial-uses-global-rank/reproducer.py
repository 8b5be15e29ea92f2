"""In a static graph, a tensor that becomes partial is zero on ranks 2 and 3. Run on 4 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import dtensor_from_local, dtensor_to_local
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
whole = [dist.Replicate(), dist.Replicate()]
partial = [dist.Replicate(), dist.Partial()]


class Network(paddle.nn.Linear):
    def forward(self, x):
        output = dist.reshard(paddle.matmul(x, self.weight), mesh, partial)
        # Without an op that keeps it partial, Paddle would cancel the two reshards.
        local = dtensor_to_local(output, mesh, partial)
        return dtensor_from_local(local * 2, mesh, partial)


def loss(output, y):
    return (dist.reshard(output, mesh, whole) * y).sum()


network = Network(1, 1, paddle.nn.initializer.Constant(1), bias_attr=False)
x = dist.shard_tensor(paddle.ones([1, 1]), mesh, whole)
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
dist.shard_layer(network, mesh)
optimizer = paddle.optimizer.SGD(parameters=network.parameters())
model = dist.to_static(network, None, loss, optimizer, None, specs)
model.train()

result = model(x, x)
assert result == 2, f"rank {dist.get_rank()} has computed 1 * 2 as {result}"
