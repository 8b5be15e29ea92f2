"""set_state_dict raises on a rank outside the layer's mesh, as in a pipeline. Run on 2 ranks."""

import paddle
import paddle.distributed as dist

layer = dist.shard_layer(paddle.nn.Linear(2, 2, bias_attr=False), dist.ProcessMesh([0], ["x"]))

layer.set_state_dict({"weight": paddle.ones([2, 2])})  # RuntimeError on rank 1

if dist.get_rank() == 0:
    assert (layer.weight.numpy() == 1).all()
