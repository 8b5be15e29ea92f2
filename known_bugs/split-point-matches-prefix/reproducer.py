"""A stage that should end after `block` keeps `block2` too. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([[0], [1]], ["pp", "dp"])
names = ("block", "block2", "head")
network = paddle.nn.Sequential(*((name, paddle.nn.Linear(2, 2)) for name in names))
dist.parallelize(network, None, mesh, {"pp_config": {"split_spec": {"block": dist.SplitPoint.END}}})

ranks = network.block2.weight.process_mesh.process_ids
assert ranks == [1], ranks  # [0], though its input is sent to rank 1
