"""Tensor fusion leaves a gradient partial over the second mesh axis. Run on 4 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import tensor_fusion_helper

if not paddle.is_compiled_with_cuda():  # fusion asks for these two only to manage memory
    tensor_fusion_helper.__current_device_type__ = "gpu"
    paddle.device.cuda.empty_cache = lambda: None

mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
dist.auto_parallel.set_mesh(mesh)
layer = dist.shard_layer(paddle.nn.Linear(16, 16, bias_attr=False), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
paddle.amp.decorate(layer, optimizer, "O2", master_grad=True)
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))
optimizer._enable_tensor_fusion()

x = dist.shard_tensor(paddle.ones([2, 2, 16]), mesh, [dist.Shard(0), dist.Shard(1)])
with paddle.amp.auto_cast(level="O2"):
    output = layer(x)
output.astype("float32").sum().backward()
received = []
optimizer._inner_opt._append_optimize_op = lambda block, pair: received.append(pair[1].numpy())
optimizer.step()

assert all(part[0] == 4 for part in received), f"a gradient of 4 has become {received[0][0]}"
