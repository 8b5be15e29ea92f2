"""SGD's step replicates a master weight that sharding has split. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
layer = dist.shard_layer(paddle.nn.Linear(4, 4, bias_attr=False), mesh)
sgd = paddle.optimizer.SGD(0.1, parameters=layer.parameters())
paddle.amp.decorate(layer, sgd, "O2")
optimizer = dist.shard_optimizer(sgd, dist.ShardingStage2("dp", mesh))

x = dist.shard_tensor(paddle.ones([2, 4], "float16"), mesh, [dist.Replicate()])
layer(x).astype("float32").sum().backward()
optimizer.step()

(master,) = sgd.state_dict()["master_weights"].values()
assert master.placements == [dist.Shard(0)], f"the master weight is now {master.placements}"
