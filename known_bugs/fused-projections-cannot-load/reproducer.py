"""A model whose gated unit is fused cannot load its state. Run on 2 ranks."""

import os

import paddle
import paddle.distributed as dist

os.environ["FLAGS_enable_fused_ffn_qkv_pass"] = "1"  # noqa: SIM112
mesh = dist.ProcessMesh([[0], [1]], ["dp", "mp"])


class Gated(paddle.nn.LayerList):
    def forward(self, x):
        return paddle.incubate.nn.functional.swiglu(self[0](x), self[1](x))


layer = Gated(paddle.nn.Linear(2, 2, bias_attr=False) for _ in range(2))
for part in layer:
    part.weight = dist.shard_tensor(part.weight, mesh, [dist.Replicate(), dist.Shard(1)])
rows = paddle.io.TensorDataset([paddle.ones([2, 2]), paddle.ones([2, 2])])
loader = dist.shard_dataloader(paddle.io.DataLoader(rows, batch_size=2), mesh)
optimizer = paddle.optimizer.SGD(parameters=layer.parameters())
model = dist.to_static(layer, loader, paddle.nn.MSELoss(), optimizer)
model.train()
model.set_state_dict(model.state_dict("param"))  # ValueError
