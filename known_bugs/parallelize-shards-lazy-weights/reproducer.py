"""dist.parallelize at sharding level 3 raises on a lazy network. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
dist.auto_parallel.set_mesh(mesh)
with paddle.LazyGuard():
    layer = paddle.nn.Linear(4, 4, bias_attr=False)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())

layer, _ = dist.parallelize(layer, optimizer, mesh, {"dp_config": {"sharding_level": 3}})

assert layer.weight.placements == [dist.Shard(0)]
