"""A model that is decorated after another has trained gets no master gradients. Run on 1 rank."""

import paddle
import paddle.distributed as dist

mesh = dist.ProcessMesh([0], ["dp"])
for name in ("first", "second"):
    layer = dist.shard_layer(paddle.nn.Linear(2, 2, bias_attr=False), mesh)
    paddle.amp.decorate(layer, level="O2", master_grad=True)
    with paddle.amp.auto_cast(level="O2"):
        output = layer(dist.shard_tensor(paddle.ones([2, 2]), mesh, [dist.Replicate()]))
    output.astype("float32").sum().backward()

    dtype = layer.weight.grad.dtype
    assert dtype == paddle.float32, f"the {name} model's gradient is {dtype}"
