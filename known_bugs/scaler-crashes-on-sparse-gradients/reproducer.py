"""GradScaler ends the process with SIGSEGV on a sparse gradient. Run on 1 rank."""

import paddle

table = paddle.nn.Embedding(4, 2, sparse=True, weight_attr=paddle.nn.initializer.Constant(0))
optimizer = paddle.optimizer.SGD(1.0, table.parameters())
scaler = paddle.amp.GradScaler(init_loss_scaling=4.0)

with paddle.amp.auto_cast():
    loss = table(paddle.to_tensor([1])).sum()
scaler.scale(loss).backward()
scaler.step(optimizer)  # SIGSEGV

assert table.weight[1].tolist() == [-1, -1], table.weight
