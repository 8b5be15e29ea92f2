"""With tensor fusion, the clip counts a replicated gradient once a TP rank. Run on 4 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import tensor_fusion_helper

if not paddle.is_compiled_with_cuda():  # fusion asks for these two only to manage memory
    tensor_fusion_helper.__current_device_type__ = "gpu"
    paddle.device.cuda.empty_cache = lambda: None

mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
dist.auto_parallel.set_mesh(mesh)
zeros = paddle.nn.initializer.Constant(0)
layer = dist.shard_layer(paddle.nn.Linear(16, 16, zeros, bias_attr=False), mesh)
clip = paddle.nn.ClipGradByGlobalNorm(1.0)
optimizer = paddle.optimizer.SGD(1.0, parameters=layer.parameters(), grad_clip=clip)
paddle.amp.decorate(layer, optimizer, "O2", master_grad=True)
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))
optimizer._enable_tensor_fusion()

x = dist.shard_tensor(paddle.ones([2, 16]), mesh, [dist.Shard(0), dist.Replicate()])
with paddle.amp.auto_cast(level="O2"):
    output = layer(x)
output.astype("float32").sum().backward()
received = []
optimizer._inner_opt._append_optimize_op = lambda block, pair: received.append(pair[1].numpy())
optimizer.step()

norm = 16 * received[0][0]  # the gradient has 256 equal elements
assert abs(norm - 1) < 0.01, f"the clipped gradient's norm is {norm:.3f}, not 1"
