"""With a bias, each data-parallel rank computes the whole batch's gradient. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0, 1], ["dp"])
x = dist.shard_tensor(paddle.ones([4, 1]), mesh, [dist.Shard(0)])

for has_bias in (False, True):
    layer = dist.shard_layer(paddle.nn.Linear(1, 1, bias_attr=has_bias), mesh)
    layer(x).sum().backward()
    rows = layer.weight.grad._local_value().item()
    assert rows == 2, f"with {has_bias=}, this rank summed {rows:.0f} rows, and it holds 2"
