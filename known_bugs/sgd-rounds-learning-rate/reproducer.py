"""At O2, SGD rounds the learning rate to half before it steps a master weight. Run on 1 rank."""

import paddle

layer = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(0), bias_attr=False)
optimizer = paddle.optimizer.SGD(1e-8, parameters=layer.parameters())  # 0 in fp16
paddle.amp.decorate(layer, optimizer, "O2")

with paddle.amp.auto_cast(level="O2"):
    output = layer(paddle.full([1, 1], 1000.0))
output.backward()
optimizer.step()

[master] = optimizer.state_dict()["master_weights"].values()
assert abs(master.item() / -1e-5 - 1) < 1e-6, f"the master weight is {master.item()}, not -1e-05"
