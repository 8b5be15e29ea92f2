"""Layers before a recomputed block get no master gradients. Run on 1 rank."""

import paddle
from paddle.distributed.fleet.utils import recompute

first, block = paddle.nn.Linear(2, 2), paddle.nn.Linear(2, 2)
paddle.amp.decorate([first, block], level="O2", master_grad=True)
with paddle.amp.auto_cast(level="O2"):
    output = recompute(block, first(paddle.ones([2, 2])))
output.astype("float32").sum().backward()

assert block.weight.grad.dtype == paddle.float32
dtype = first.weight.grad.dtype
assert dtype == paddle.float32, f"the gradient of the layer before the block is {dtype}"
