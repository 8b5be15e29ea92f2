"""Reading a sharded optimizer's state before its first step takes a step. Run on 1 rank."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0], ["dp"])
layer = dist.shard_layer(paddle.nn.Linear(2, 2, paddle.nn.initializer.Constant(1)), mesh)
optimizer = dist.shard_optimizer(
    paddle.optimizer.AdamW(0.1, beta1=0.5, parameters=layer.parameters(), weight_decay=0.5)
)

state = optimizer.state_dict()

weight = layer.weight.numpy()[0, 0]
power = next(value.numpy().item() for key, value in state.items() if "beta1_pow" in key)
assert (weight, power) == (1, 0.5), f"the weight is {weight:g}, not 1; beta1_pow {power}, not 0.5"
