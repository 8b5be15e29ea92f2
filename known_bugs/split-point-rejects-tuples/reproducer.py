"""A layer that ends a stage raises if it returns a tuple. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([[0], [1]], ["pp", "dp"])
network = paddle.nn.Sequential(paddle.nn.Identity(), paddle.nn.Identity())
dist.parallelize(network, None, mesh, {"pp_config": {"split_spec": {"0": dist.SplitPoint.END}}})

x = dist.shard_tensor(paddle.ones([2]), mesh[0], [dist.Replicate()])
network((x,))  # TypeError
