"""Parallel cross-entropy gives a wrong loss on the second pipeline stage. Run on 4 ranks."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

options = dist.fleet.DistributedStrategy()
options.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "pp_degree": 2}
dist.fleet.init(is_collective=True, strategy=options)
dist.set_mesh(dist.ProcessMesh([[[0, 1]], [[2, 3]]], ["pp", "dp", "mp"]))
meshes = [dist.ProcessMesh([ranks], ["dp", "mp"]) for ranks in ([0, 1], [2, 3])]
whole, logits = [dist.Replicate()] * 2, np.arange(4, dtype="float32")


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(1, 1, nn.initializer.Constant(1), False)
        self.head = nn.Linear(1, 4, nn.initializer.Assign(logits[None]), False)
        self.first.weight = dist.shard_tensor(self.first.weight, meshes[0], whole)
        self.head.weight = dist.shard_tensor(self.head.weight, meshes[1], [whole[0], dist.Shard(1)])

    def forward(self, x):
        return self.head(dist.reshard(self.first(x), meshes[1], whole))


network, strategy = Network(), dist.Strategy()
strategy._mp_optimization.replace_with_parallel_cross_entropy = True
data = paddle.io.TensorDataset([paddle.ones([2, 1]), paddle.ones([2, 1], "int64")])
loader = dist.shard_dataloader(paddle.io.DataLoader(data, batch_size=2), meshes)
optimizer = dist.shard_optimizer(paddle.optimizer.SGD(0.1, network.parameters()))
model = dist.to_static(network, loader, nn.CrossEntropyLoss(), optimizer, strategy)
model.train()
loss = model(*next(iter(loader())))
if dist.get_rank() >= 2:
    np.testing.assert_allclose(loss, np.log(np.exp(logits).sum()) - logits[1], rtol=1e-5)
