"""Static tensor fusion clips by a norm that includes uninitialised padding. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec
from paddle.distributed.fleet.utils import tensor_fusion_helper

if not paddle.is_compiled_with_cuda():  # fusion asks for it only to align its buffers
    tensor_fusion_helper.__current_device_type__ = "gpu"


class CountingClip(paddle.nn.ClipGradByGlobalNorm):
    def __call__(self, pairs):
        self.elements = sum(gradient.shape[0] for _, gradient in pairs)
        return super().__call__(pairs)


mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
zeros = paddle.nn.initializer.Constant(0)
layer = dist.shard_layer(paddle.nn.Linear(1, 1, zeros, bias_attr=False), mesh)
clip = CountingClip(10.0)
sgd = paddle.optimizer.SGD(1.0, parameters=layer.parameters(), grad_clip=clip)
optimizer = dist.shard_optimizer(sgd, dist.ShardingStage1("dp", mesh))
strategy = dist.Strategy()
strategy.sharding.enable_tensor_fusion = True

x = dist.shard_tensor(paddle.ones([2, 1]), mesh, [dist.Shard(0)])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]
model = dist.to_static(layer, None, lambda out, y: (out * y).sum(), optimizer, strategy, specs)
model.train()
model(x, x)

# What the padding holds is chance. With glibc's MALLOC_PERTURB_=180, this assertion always fails.
weight = paddle.static.global_scope().find_var(layer.weight.name).get_tensor().__array__().item()
assert weight == -2, f"a gradient of 2, under a clip at 10, has moved the weight to {weight}"
assert clip.elements <= 1, f"the clip reads {clip.elements} elements for a weight that has 1"
