"""recompute_sequential passes a segment's rows as separate arguments. Run on 1 rank."""

import paddle
from paddle.incubate.distributed.fleet import recompute_sequential

model = paddle.nn.Sequential(paddle.nn.Linear(2, 2), paddle.nn.Linear(2, 2))
for rows in (1, 3):  # one row loses its batch dim, and more raise TypeError
    x = paddle.ones([rows, 2])
    x.stop_gradient = False
    shape = recompute_sequential({"segments": 2}, model, x).shape
    assert shape == [rows, 2], f"the output's shape is {shape}, not {[rows, 2]}"
