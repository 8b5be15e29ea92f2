"""Sharding overlap raises on a rank that owns only a buffer's padding. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import tensor_fusion_helper

if not paddle.is_compiled_with_cuda():  # fusion asks for these two only to manage memory
    tensor_fusion_helper.__current_device_type__ = "gpu"
    paddle.device.cuda.empty_cache = lambda: None

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
layer = dist.shard_layer(paddle.nn.Linear(8, 16, bias_attr=False), mesh)  # 256 bytes in fp16
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
paddle.amp.decorate(layer, optimizer, "O2", master_grad=True)
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))
optimizer._enable_tensor_fusion()
optimizer._enable_sharding_overlap(layer)

with paddle.amp.auto_cast(level="O2"):
    output = layer(dist.shard_tensor(paddle.ones([2, 8]), mesh, [dist.Shard(0)]))
output.astype("float32").sum().backward()
optimizer.step()  # IndexError on rank 1
