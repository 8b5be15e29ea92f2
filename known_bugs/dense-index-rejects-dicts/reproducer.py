"""dense_tensor_idx raises on a batch that is a dict. Run on 2 ranks."""

import numpy as np
import paddle
import paddle.distributed as dist

rows = paddle.io.DataLoader([{"x": np.ones(1)}] * 2, batch_size=2)
mesh = dist.ProcessMesh([0, 1], ["dp"])

next(iter(dist.shard_dataloader(rows, mesh, dense_tensor_idx=[[0]])))  # AttributeError
