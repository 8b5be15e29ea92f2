"""shard_layer puts a buffer that is not persistent into the state dict. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

layer = paddle.nn.Layer()
layer.register_buffer("cache", paddle.ones([2]), persistable=False)
dist.shard_layer(layer, dist.ProcessMesh([0, 1], ["dp"]))

assert not layer.state_dict(), list(layer.state_dict())  # ["cache"]
