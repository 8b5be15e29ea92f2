"""allreduce_matmul_grad_overlapping leaves a static graph as it is. Run on 2 ranks."""

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0, 1], ["mp"])
x = dist.shard_tensor(paddle.ones([2, 4, 4]), mesh, [dist.Replicate()])
specs = [[DistributedInputSpec.from_dtensor(x, name)] for name in ("x", "y")]


def compiled(overlaps):
    first, second = (paddle.nn.Linear(4, 4, bias_attr=False) for _ in range(2))
    first.weight = dist.shard_tensor(first.weight, mesh, [dist.Replicate()])
    second.weight = dist.shard_tensor(second.weight, mesh, [dist.Shard(1)])
    network, strategy = paddle.nn.Sequential(first, second), dist.Strategy()
    strategy._mp_optimization.allreduce_matmul_grad_overlapping = overlaps
    sgd = paddle.optimizer.SGD(parameters=network.parameters())
    model = dist.to_static(network, None, lambda out, y: (out * y).sum(), sgd, strategy, specs)
    model.train()
    ops = model._engine.main_program.global_block().ops
    return [(op.name(), op.has_attr("execution_stream")) for op in ops]


assert compiled(True) != compiled(False), "the option changes no op and no stream"
