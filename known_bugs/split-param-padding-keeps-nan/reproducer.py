"""With split_param and a clip, the step after a skipped one gives NaN weights. Run on 2 ranks."""

import math

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
fleet.init(is_collective=True, strategy=strategy)
layer = paddle.amp.decorate(paddle.nn.Linear(1, 1, bias_attr=False), level="O2")
mix_precision_utils.MixPrecisionLayer(layer, "float16")
clip = paddle.nn.ClipGradByGlobalNorm(1.0)
adamw = paddle.optimizer.AdamW(parameters=layer.parameters(), grad_clip=clip, multi_precision=True)
optimizer = fleet.distributed_optimizer(mix_precision_utils.MixPrecisionOptimizer(adamw))
scaler = fleet.distributed_scaler(paddle.amp.GradScaler(init_loss_scaling=4))
for x in (math.nan, 1.0):
    with paddle.amp.auto_cast(level="O2"):
        loss = layer(paddle.full([1, 1], x)).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()

weight = layer.weight.item()
assert math.isfinite(weight), f"a finite gradient after a skipped step made the weight {weight}"
