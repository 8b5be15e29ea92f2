"""After parallelize, a group without weight decay decays. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
network = paddle.nn.Sequential(paddle.nn.LayerNorm(2))
groups = [{"params": network.parameters(), "weight_decay": 0.0}]
optimizer = paddle.optimizer.AdamW(1.0, parameters=groups, weight_decay=0.5)
network, optimizer = dist.parallelize(
    network, optimizer, mesh, {"dp_config": {"sharding_level": 0}}
)

(0 * network[0].weight).sum().backward()
optimizer.step()
assert network[0].weight.tolist() == [1, 1], network[0].weight.tolist()  # 0.5
