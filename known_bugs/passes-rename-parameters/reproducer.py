"""Static tensor fusion renames parameters, which then lose their weight decay. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec
from paddle.distributed.fleet.utils import tensor_fusion_helper

if not paddle.is_compiled_with_cuda():  # fusion asks for it only to align its buffers
    tensor_fusion_helper.__current_device_type__ = "gpu"

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
ones = paddle.nn.initializer.Constant(1)
layer = dist.shard_layer(paddle.nn.Linear(16, 16, ones, bias_attr=False), mesh)
decayed = {layer.weight.name}
adamw = paddle.optimizer.AdamW(
    1.0, parameters=layer.parameters(), weight_decay=0.5, apply_decay_param_fun=decayed.__contains__
)
optimizer = dist.shard_optimizer(adamw, dist.ShardingStage1("dp", mesh))
strategy = dist.Strategy()
strategy.sharding.enable_tensor_fusion = True
strategy.amp.enable, strategy.amp.level, strategy.amp.dtype = True, "O1", "bfloat16"

x = dist.shard_tensor(paddle.zeros([2, 16]), mesh, [dist.Shard(0)])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), optimizer, strategy, specs)
model.train()
model(x, x)

weight = paddle.static.global_scope().find_var(layer.weight.name).get_tensor().__array__().max()
assert weight == 0.5, f"a weight of 1 that decays by half has become {weight}"
