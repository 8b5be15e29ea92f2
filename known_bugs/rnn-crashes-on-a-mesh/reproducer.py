"""nn.LSTM ends the process with SIGSEGV when its input is distributed. Run on 1 rank."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0], ["dp"])
layer = paddle.nn.LSTM(2, 2)
x = paddle.ones([2, 3, 2])
wanted, _ = layer(x)

output, _ = layer(dist.shard_tensor(x, mesh, [dist.Shard(0)]))  # SIGSEGV

assert abs(output.numpy() - wanted.numpy()).max() < 1e-6
