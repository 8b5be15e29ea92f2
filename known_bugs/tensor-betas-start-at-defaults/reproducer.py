"""AdamW takes another step if beta1 is a tensor. Run on 1 rank."""

import paddle

steps = []
for beta1 in (0.5, paddle.to_tensor([0.5])):
    weight = paddle.nn.Linear(1, 1).bias
    weight.sum().backward()
    paddle.optimizer.AdamW(1.0, beta1, parameters=[weight]).step()
    steps.append(weight.item())
assert abs(steps[0] - steps[1]) < 1e-3, steps
