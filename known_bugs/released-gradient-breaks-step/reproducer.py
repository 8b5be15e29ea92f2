"""A step raises on a parameter that is idle after its gradient was released. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

layer = dist.shard_layer(paddle.nn.LayerNorm(2), dist.ProcessMesh([0, 1], ["dp"]))
optimizer = dist.shard_optimizer(paddle.optimizer.AdamW(parameters=layer.parameters()))

(layer.weight + layer.bias).sum().backward()
optimizer.step()
optimizer.clear_grad(set_to_zero=False)
layer.weight.sum().backward()
optimizer.step()  # RuntimeError: Tensor holds no memory
