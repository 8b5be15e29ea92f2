"""A static model raises in predict mode. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
layer = dist.shard_layer(paddle.nn.LayerNorm(2), mesh)
rows = paddle.io.TensorDataset([paddle.ones([2, 2]), paddle.ones([2, 2])])
loader = dist.shard_dataloader(paddle.io.DataLoader(rows, batch_size=2), mesh)

model = dist.to_static(layer, loader, paddle.nn.MSELoss())
model.predict()
model(next(iter(loader))[0])  # KeyError: 'predict'
