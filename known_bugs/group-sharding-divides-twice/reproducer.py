"""group_sharded_parallel divides an fp16 gradient twice in its first step. Run on 2 ranks."""

import paddle
from paddle.distributed.sharding import group_sharded_parallel

paddle.distributed.init_parallel_env()
ones = paddle.nn.initializer.Constant(1)
full, half = (paddle.nn.Linear(1, 1, ones, bias_attr=False) for _ in range(2))
network = paddle.nn.Sequential(full, half)
optimizer = paddle.optimizer.SGD(1.0, network.parameters())
paddle.amp.decorate(network, optimizer, "O2", excluded_layers=[full])
network, optimizer, _ = group_sharded_parallel(network, optimizer, "os_g")
with paddle.amp.auto_cast(level="O2"):
    network(paddle.ones([1, 1])).backward()
optimizer.step()

moved = 1 - half.weight.item()
assert moved == 1, f"a gradient of 1 moved the fp16 weight by {moved:g}"
