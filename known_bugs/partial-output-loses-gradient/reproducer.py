"""A LocalLayer whose output is Partial gives only the first rank a gradient. Run on 2 ranks."""

import paddle
import paddle.distributed as dist


class LocalSum(dist.LocalLayer):
    def forward(self, x):
        return x.sum()


mesh = dist.ProcessMesh([0, 1], ["dp"])
x = dist.shard_tensor(paddle.ones([2]), mesh, [dist.Shard(0)])
x.stop_gradient = False
partial = [dist.Partial(dist.ReduceType.kRedSum)]
total = LocalSum([(mesh, partial)], [(mesh, [dist.Shard(0)])])(x)
total.square().backward()

gradient = x.grad.numpy().tolist()
assert gradient == [4, 4], f"the gradient of (x0 + x1) ** 2 at [1, 1] is {gradient}, not [4, 4]"
