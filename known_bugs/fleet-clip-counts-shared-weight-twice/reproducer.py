"""Fleet's clip counts a weight that two stages share twice. Run on 2 ranks."""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)
options = {"weight_attr": nn.initializer.Constant(1), "bias_attr": False}
shared = SharedLayerDesc("shared", nn.Linear, in_features=1, out_features=1, **options)
network = PipelineLayer([shared, shared], 2, loss_fn=lambda output, _: output.sum())
optimizer = paddle.optimizer.SGD(1.0, network.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5))
batch = [paddle.ones([1, 1])] * 2
fleet.distributed_model(network).train_batch(batch, fleet.distributed_optimizer(optimizer))

moved = 1 - network.parameters()[0].item()
assert abs(moved - 0.5) < 0.001, f"the only gradient was clipped to {moved:.3g}, not 0.5"
