"""A second loop over shard_dataloader's result raises. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
rows = paddle.io.TensorDataset([paddle.ones([4, 1]), paddle.ones([4, 1])])
loader = dist.shard_dataloader(paddle.io.DataLoader(rows, batch_size=2), mesh, shard_dims="dp")

batches = [sum(1 for _ in loader) for _ in range(2)]  # RuntimeError: std::future_error
assert batches == [2, 2], f"the two epochs had {batches} batches"
