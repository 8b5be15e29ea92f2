"""The sharding stages, on parameters of the shapes that the models lack, and fused."""

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import filled, mesh_of, numbers, placements, split, split_dims, whole
from paddle import nn

from ampcheck.contracts.bench import contract, to_numpy
from ampcheck.contracts.rank import contained
from ampcheck.paddle_internals.lookup import setting
from ampcheck.paddle_internals.optimizers import enable_sharding_overlap, enable_tensor_fusion
from ampcheck.train import linear_probe

_SHAPES = [[5, 3], [1, 4], [1]]
"""Dims that do not divide, a first dim that cannot be split, and no dim that can."""


def _trained(bench, stage, shapes):
    """Return each whole parameter after two clipped steps, with the rows split between ranks."""
    rng, copies = np.random.default_rng(0), [dist.Replicate()] * bench.mesh.ndim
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
                rows = dist.shard_tensor(rows, bench.mesh, [dist.Shard(0), *copies[1:]])
            (rows * weight).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    return [dist.reshard(weight, bench.mesh, copies) for weight in weights] if stage else weights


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

    This is stage 1, and the middle parameter has a part on each rank.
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


class _Offset(nn.Layer):
    def __init__(self, size, attributes):
        super().__init__()
        options = paddle.ParamAttr(initializer=nn.initializer.Constant(0), **attributes)
        self.weight = self.create_parameter([size], options)

    def forward(self, rows):
        return (rows.astype(self.weight.dtype) * self.weight).astype("float32")


def _in_fused_buffers(bench, overlaps):
    mesh, size = mesh_of(dp=2), 200
    gradient = np.arange(size, dtype=np.float32) % 5 - 2
    attributes = [{}, {"need_clip": False}, {"learning_rate": 0.5}]
    network = dist.shard_layer(nn.LayerList(_Offset(size, each) for each in attributes), mesh)
    # Each of two micro-batches has a row on each rank, and the clip halves two parameters' sums.
    clip, epsilon = nn.ClipGradByGlobalNorm(8**0.5 * float(np.linalg.norm(gradient))), 2.0**40
    optimizer = paddle.optimizer.AdamW(
        epsilon, 0.0, 0.0, epsilon, network.parameters(), 0.0, grad_clip=clip
    )
    paddle.amp.decorate(network, optimizer, "O2", bench.half, master_grad=True)
    optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh), 2)
    setting(optimizer, "strategy").sharding.comm_buffer_size_MB = 0  # one for each parameter
    enable_tensor_fusion(optimizer)
    if overlaps:
        enable_sharding_overlap(optimizer, network)

    def outputs(row):
        with paddle.amp.auto_cast(level="O2", dtype=bench.half):
            return [layer(split(np.tile(row, (2, 1)), mesh, 0)) for layer in network]

    for _ in range(3):
        for _ in range(2):
            first, second, third = outputs(gradient)
            (first.sum() + second.sum() + third.sum()).backward()
        optimizer.step()
        optimizer.clear_grad()
    seen = [to_numpy(output)[0] for output in outputs(np.ones_like(gradient))]
    wanted = [-3 * share * gradient for share in (2, 4, 1)]
    yield f"the next forward pass has the trained weights, overlap={overlaps}", seen, wanted


@contract(on=["dp2"])
def test_fused_buffers(bench):
    """Several fused buffers, with or without overlap, keep each parameter's own options."""
    for overlaps in (False, True):
        yield from contained(f"overlap={overlaps}", _in_fused_buffers, bench, overlaps)


def _split_moments(mesh, stage, *dims):
    layer = filled(nn.Linear(4, 4, bias_attr=False))
    layer.weight = dist.shard_tensor(layer.weight, mesh, placements(mesh, *dims))
    optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
    optimizer = dist.shard_optimizer(optimizer, getattr(dist, f"ShardingStage{stage}")("dp", mesh))
    layer(split(numbers(0, 4, 4), mesh)).sum().backward()
    optimizer.step()
    state, axis = optimizer.state_dict(), mesh.dim_names.index("dp")
    return [split_dims(state[name])[axis] for name in state if "moment" in name]


@contract(on=["dp2"])
def test_second_axis(bench):
    """A stage splits the moments along a later mesh axis, if the first one splits the weight."""
    for stage in (1, 2, 3):
        seen = _split_moments(mesh_of(mp=1, dp=2), stage, 1)
        yield f"stage {stage} splits the moments along the free axis", seen, [0, 0]


@contract(on=["dp2"])
def test_named_axis(bench):
    """A stage splits the moments along the axis that it is given, wherever the mesh has it."""
    seen = _split_moments(mesh_of(mp=1, dp=2), 1)
    yield "stage 1 splits the moments along its own axis", seen, [0, 0]


@contract(on=["dp2", "tp2"])
def test_scattered_gradients(bench):
    """Stage 1 sums each gradient once, into shards where it can, before the clip reads it."""
    mesh, seen = mesh_of(dp=bench.case.dp, mp=bench.case.tp), []
    shapes, by_rows = ([4, 2], [1, 4], [1, 1]), (0, None) if bench.case.dp > 1 else (None, 0)

    class Watching(nn.ClipGradByGlobalNorm):
        def __call__(self, pairs):
            seen.extend([split_dims(gradient), whole(gradient)] for _, gradient in pairs)
            return pairs

    weights = [paddle.create_parameter(shape, "float32") for shape in shapes]
    weights = [dist.shard_tensor(weight, mesh, placements(mesh)) for weight in weights]
    optimizer = paddle.optimizer.SGD(parameters=weights, grad_clip=Watching(1.0))
    optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))
    rows = [numbers(0, 2, *shape) for shape in shapes]
    for weight, values in zip(weights, rows, strict=True):
        (split(values, mesh, *by_rows) * weight).sum().backward()
    optimizer.step()
    for shape, dim, values, gradient in zip(shapes, (0, 1, None), rows, seen, strict=True):
        dims = [None if axis is None else dim for axis in by_rows]
        yield f"a gradient of {shape} is scattered", gradient, [dims, values.sum(0)]
