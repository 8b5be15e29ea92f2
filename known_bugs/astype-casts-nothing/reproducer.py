"""Layer.astype leaves the weights in fp32. Run on 1 rank."""

import paddle

layer = paddle.nn.Linear(2, 2).astype("float16")
assert layer.weight.dtype == paddle.float16, layer.weight.dtype
