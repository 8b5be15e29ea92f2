"""With NumPy 2.4 or later, GradScaler raises when it lowers the scale. Run on 1 rank."""

import paddle

layer = paddle.nn.Linear(2, 2)
optimizer = paddle.optimizer.SGD(0.1, parameters=layer.parameters())
scaler = paddle.amp.GradScaler(init_loss_scaling=4.0, decr_every_n_nan_or_inf=1)

with paddle.amp.auto_cast():
    loss = layer(paddle.full([1, 2], float("inf"))).sum()
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()  # TypeError: only 0-dimensional arrays can be converted to Python scalars

assert scaler.state_dict()["scale"] == 2
