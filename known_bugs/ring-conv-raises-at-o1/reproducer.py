"""At O1, a Conv2D whose input is split by width raises in backward. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["mp"])
layer = paddle.nn.Conv2D(1, 1, 1, bias_attr=False)
layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Replicate()])

with paddle.amp.auto_cast(dtype="bfloat16"):
    output = layer(dist.shard_tensor(paddle.ones([1, 1, 1, 2]), mesh, [dist.Shard(3)]))
output.astype("float32").sum().backward()  # conv2d_grad gets fp32 and bf16
