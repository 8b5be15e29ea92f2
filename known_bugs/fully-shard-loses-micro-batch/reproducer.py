"""fully_shard's fused buffer does not add two micro-batches up. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.distributed.fsdp.fully_shard import fully_shard

if not paddle.is_compiled_with_cuda():  # It asks a GPU for its alignment, and to empty its cache.
    tensor_fusion_helper.__current_device_type__ = "gpu"
    paddle.device.cuda.empty_cache = lambda: None

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
layer = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(0), bias_attr=False)
fully_shard(layer, mesh=mesh)
optimizer = paddle.optimizer.SGD(1.0, layer.parameters())

for size in (1.0, 10.0):
    layer(dist.shard_tensor(paddle.full([2, 1], size), mesh, [dist.Shard(0)])).sum().backward()
optimizer.step()

weight = layer(dist.shard_tensor(paddle.ones([1, 1]), mesh, [dist.Replicate()])).item()
assert weight == -22, weight
