"""With sharding overlap, state_dict has some weights from before the step. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import tensor_fusion_helper

if not paddle.is_compiled_with_cuda():  # fusion asks for these two only to manage memory
    tensor_fusion_helper.__current_device_type__ = "gpu"
    paddle.device.cuda.empty_cache = lambda: None

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
paddle.seed(0)
model = paddle.nn.Sequential(*(paddle.nn.Linear(16, 16, bias_attr=False) for _ in range(2)))
dist.shard_layer(model, mesh)
optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
# The fp32 layer gets a second buffer.
paddle.amp.decorate(model, optimizer, "O2", master_grad=True, excluded_layers=model[1])
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))
optimizer._enable_tensor_fusion()
optimizer._enable_sharding_overlap(model)
x = dist.shard_tensor(paddle.ones([2, 16]), mesh, [dist.Shard(0)])

with paddle.amp.auto_cast(level="O2"):
    output = model(x)
output.astype("float32").sum().backward()
before = model[1].weight.numpy().copy()
optimizer.step()

unchanged = (model.state_dict()["1.weight"].numpy() == before).sum()
assert not unchanged, f"{unchanged} of {before.size} weights are from before the step"
