"""A Conv2D whose input is split by width leaves out its bias. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["mp"])
layer = paddle.nn.Conv2D(1, 1, 1, bias_attr=paddle.nn.initializer.Constant(3))

output = layer(dist.shard_tensor(paddle.zeros([1, 1, 1, 2]), mesh, [dist.Shard(3)]))
values = dist.unshard_dtensor(output).flatten().tolist()
assert values == [3, 3], values  # 0
