"""Stage 1 does not split along the axis that it is given. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([[0, 1]], ["mp", "dp"])
layer = dist.shard_layer(paddle.nn.Linear(4, 4, bias_attr=False), mesh)
optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))
layer.weight.sum().backward()
optimizer.step()
for name, state in optimizer.state_dict().items():
    assert "moment" not in name or state.placements[1].is_shard(), state.placements
