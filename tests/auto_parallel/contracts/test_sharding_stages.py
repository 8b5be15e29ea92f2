"""The sharding stages, on parameters of the shapes that the models lack, and fused."""

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.contracts.bench import contract
from ampcheck.paddle_internals.optimizers import enable_tensor_fusion
from ampcheck.train import linear_probe

_SHAPES = [[5, 3], [1, 4], [1]]
"""Dims that do not divide, a first dim that cannot be split, and no dim that can."""


def _trained(bench, stage, shapes):
    """Each parameter, whole, after two clipped steps on rows that the ranks share out."""
    rng, whole = np.random.default_rng(0), [dist.Replicate()] * bench.mesh.ndim
    weights = []
    for shape in shapes:
        start = paddle.nn.initializer.Assign(rng.normal(size=shape).astype(np.float32))
        weight = paddle.create_parameter(shape, "float32", default_initializer=start)
        weights.append(bench.placed(weight) if stage else weight)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(0.25, epsilon=0.125, parameters=weights, grad_clip=clip)
    if stage:
        sharding = getattr(dist, f"ShardingStage{stage}")("dp", bench.mesh)
        optimizer = dist.shard_optimizer(optimizer, sharding)
    for _ in range(2):
        for weight in weights:
            rows = paddle.to_tensor(rng.normal(size=[2 * bench.case.dp, *weight.shape]), "float32")
            if stage:
                rows = dist.shard_tensor(rows, bench.mesh, [dist.Shard(0), *whole[1:]])
            (rows * weight).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    return [dist.reshard(weight, bench.mesh, whole) for weight in weights] if stage else weights


@contract(on=["dp2"])
def test_awkward_shapes(bench):
    """Each stage trains shapes that do not divide as one rank does."""
    for stage in (1, 2, 3):
        # Stage 3 splits the first dim whatever its size, and raises on the empty shard.
        shapes = _SHAPES[:1] if stage == 3 else _SHAPES
        claim = f"stage {stage} trains the shapes {shapes} as one rank does"
        yield claim, _trained(bench, stage, shapes), _trained(bench, 0, shapes)


@contract(on=["dp2"])
def test_linear_gradient(bench):
    """A Linear with a bias leaves the batch split in its backward pass."""
    yield "a Linear with a bias does not gather the batch", linear_probe.gathers_batch(), False


@contract(on=["dp2"])
def test_tensor_fusion(bench):
    """Gradients in one flat buffer are summed, reduced, clipped and cleared.

    Stage 1 in one flat buffer, whose middle parameter lies on both sides of a rank's edge.
    """
    sizes, rows = (100, 300, 200), bench.case.dp
    zeros = paddle.nn.initializer.Constant(0)
    weights = [
        bench.placed(paddle.create_parameter([size], "float32", default_initializer=zeros))
        for size in sizes
    ]
    gradients = [np.arange(size, dtype=np.float32) % 7 - 2 for size in sizes]
    norm = 2 * rows * float(np.linalg.norm(np.concatenate(gradients)))
    # So large an epsilon makes this SGD at a rate of 0.25. SGD itself takes no master gradients.
    clip, epsilon = paddle.nn.ClipGradByGlobalNorm(norm / 2), 2.0**40
    optimizer = paddle.optimizer.AdamW(
        0.25 * epsilon, 0.0, 0.0, epsilon, weights, 0.0, grad_clip=clip
    )
    network = paddle.nn.ParameterList(weights)
    paddle.amp.decorate(network, optimizer, "O2", bench.half, master_grad=True)
    optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", bench.mesh))
    enable_tensor_fusion(optimizer)
    by_rows = [dist.Shard(0), dist.Replicate()]
    inputs = [dist.shard_tensor(np.tile(g, (rows, 1)), bench.mesh, by_rows) for g in gradients]
    for size in (1.0, 0.25, 1.0):  # The clip halves the large ones, and leaves the small one.
        for _ in range(2):
            with paddle.amp.auto_cast(level="O2", dtype=bench.half):
                terms = [(x * w).sum() for x, w in zip(inputs, weights, strict=True)]
            (size * sum(terms[1:], terms[0])).backward()
        optimizer.step()
        optimizer.clear_grad()
    wanted = [-0.25 * (0.5 + 0.25 + 0.5) * 2 * rows * gradient for gradient in gradients]
    yield "fused gradients are accumulated, reduced, clipped and cleared", weights, wanted
