"""The backward pass of split raises on a rank outside its mesh. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
layer = dist.shard_layer(paddle.nn.Linear(2, 2, bias_attr=False), dist.ProcessMesh([0], ["x"]))

x = layer.weight * 2
other_use = (x * 3).sum()
first, second = x.split(2, axis=1)
(other_use + (first * second).sum()).backward()  # TypeError on rank 1
