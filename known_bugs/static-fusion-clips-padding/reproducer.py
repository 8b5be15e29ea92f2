"""Static tensor fusion clips by a norm that includes uninitialised padding. Run on 2 ranks."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec
from paddle.distributed.fleet.utils import tensor_fusion_helper

if not paddle.is_compiled_with_cuda():  # fusion asks for it only to align its buffers
    tensor_fusion_helper.__current_device_type__ = "gpu"

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
zeros = paddle.nn.initializer.Constant(0)
layer = dist.shard_layer(paddle.nn.Linear(1, 1, zeros, bias_attr=False), mesh)
clip = paddle.nn.ClipGradByGlobalNorm(10.0)
sgd = paddle.optimizer.SGD(1.0, parameters=layer.parameters(), grad_clip=clip)
optimizer = dist.shard_optimizer(sgd, dist.ShardingStage1("dp", mesh))
strategy = dist.Strategy()
strategy.sharding.enable_tensor_fusion = True

x = dist.shard_tensor(paddle.ones([2, 1]), mesh, [dist.Shard(0)])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), optimizer, strategy, specs)
model.train()
model(x, 0 * x)  # allocates the buffers

# What the padding holds is chance, so fill the gradients' buffer. A step overwrites the rest of it.
scope = paddle.static.global_scope()
shape = scope.find_var(f"fused@-{layer.weight.name}").get_tensor().shape()
for name in scope.local_var_names():
    if "_inner_var_" in name and (tensor := scope.find_var(name).get_tensor()).shape() == shape:
        tensor.set(np.full(shape, 100, "float32"), paddle.framework._current_expected_place())
model(x, x)

weight = scope.find_var(layer.weight.name).get_tensor().__array__().item()
assert weight == -2, f"a gradient of 2, under a clip at 10, has moved the weight to {weight}"
