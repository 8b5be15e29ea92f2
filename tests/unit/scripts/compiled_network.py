"""Networks under paddle.jit.to_static, in bf16. The loss is computed outside auto_cast.

Usage: compiled_network.py FORM...    "whole" compiles one graph, and "parts" may split it.
"wrong" is "parts" with a gradient that is 20% too large under AMP. "blocked" is "whole" with
every matmul in fp32.
"""

import sys

import paddle
from paddle import nn

for form in sys.argv[1:]:
    paddle.seed(0)
    network = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    network = paddle.jit.to_static(network, full_graph=form in ("whole", "blocked"))
    optimizer = paddle.optimizer.Momentum(0.01, parameters=network.parameters())
    black_list = ["matmul_v2", "linear_v2"] if form == "blocked" else None
    for _ in range(8):
        with paddle.amp.auto_cast(dtype="bfloat16", custom_black_list=black_list):
            logits = network(paddle.randn([32, 16]))
        if form == "wrong" and logits.dtype != paddle.float32:
            logits.register_hook(lambda gradient: gradient * 1.2)
        labels = paddle.randint(0, 4, [32])
        nn.functional.cross_entropy(logits.astype("float32"), labels).backward()
        optimizer.step()
        optimizer.clear_grad()
