"""With split_param and no main_grad, only the first step has a gradient. Run on 2 ranks."""

import paddle
from paddle.distributed import fleet

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
fleet.init(is_collective=True, strategy=strategy)
layer = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(0), bias_attr=False)
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(1.0, layer.parameters()))
for _ in range(3):
    layer(paddle.ones([1, 1])).backward()
    optimizer.step()
    optimizer.clear_grad()

weight = layer.weight.item()
assert weight == -3, f"three steps of -1 moved the weight to {weight:g}"
