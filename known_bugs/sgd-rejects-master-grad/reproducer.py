"""SGD raises on a half parameter's fp32 master gradient. Run on 1 rank."""

import paddle

layer = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(0), bias_attr=False)
optimizer = paddle.optimizer.SGD(0.5, parameters=layer.parameters())
paddle.amp.decorate(layer, optimizer, "O2", master_grad=True)

with paddle.amp.auto_cast(level="O2"):
    output = layer(paddle.ones([1, 1]))
output.backward()
optimizer.step()  # ValueError: The type of data we are trying to retrieve (float16) does not match

assert layer.weight.item() == -0.5
