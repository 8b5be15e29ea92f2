"""Parallel cross-entropy takes logits that are split by row for split classes. Run on 2 ranks."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

options = dist.fleet.DistributedStrategy()
options.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "pp_degree": 1}
dist.fleet.init(is_collective=True, strategy=options)
mesh, logits = dist.ProcessMesh([[0, 1]], ["dp", "mp"]), np.arange(4, dtype="float32")
dist.set_mesh(mesh)


class Network(nn.Linear):
    def forward(self, x):
        return super().forward(dist.reshard(x, mesh, [dist.Replicate(), dist.Shard(0)]))


network = dist.shard_layer(Network(1, 4, nn.initializer.Assign(logits[None]), False), mesh)
strategy = dist.Strategy()
strategy._mp_optimization.replace_with_parallel_cross_entropy = True
data = paddle.io.TensorDataset([paddle.ones([2, 1]), paddle.ones([2, 1], "int64")])
loader = dist.shard_dataloader(paddle.io.DataLoader(data, batch_size=2), mesh)
optimizer = dist.shard_optimizer(paddle.optimizer.SGD(0.1, network.parameters()))
model = dist.to_static(network, loader, nn.CrossEntropyLoss(), optimizer, strategy)
model.train()
loss = model(*next(iter(loader())))
np.testing.assert_allclose(loss, np.log(np.exp(logits).sum()) - logits[1], rtol=1e-5)
