"""A disabled auto_cast that names bfloat16 turns an fp16 scaler off. Run on 1 rank."""

import paddle

scaler = paddle.amp.GradScaler(init_loss_scaling=512.0)

with paddle.amp.auto_cast(dtype="float16"):
    loss = paddle.ones([])
    with paddle.amp.auto_cast(enable=False, dtype="bfloat16"):
        pass
scaled = scaler.scale(loss).item()

assert scaled == 512, f"the loss was scaled by {scaled}, and is_enable() is {scaler.is_enable()}"
