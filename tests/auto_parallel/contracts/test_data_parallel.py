"""The other ways to train data-parallel, each against the same steps on one rank."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import (
    ROUNDING,
    filled,
    flags,
    mesh_of,
    near,
    numbers,
    split,
    split_dims,
    whole,
)
from paddle import nn
from paddle.distributed.auto_parallel.high_level_api import ToDistributedConfig
from paddle.io import DataLoader

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract
from ampcheck.contracts.rank import contained

_X, _TARGETS = numbers(30, 16, 4), numbers(31, 16, 4)


class TransformerLayer(nn.Linear):
    """fully_shard gives each layer of this name a buffer of its own."""


class _Pairs(paddle.io.Dataset):
    def __len__(self):
        return len(_X)

    def __getitem__(self, index):
        return _X[index], _TARGETS[index]


def _loader():
    return DataLoader(_Pairs(), batch_size=4)


def _adamw(network, clip=None):
    return paddle.optimizer.AdamW(
        0.125, epsilon=1.0, parameters=network.parameters(), grad_clip=clip
    )


def _moves(bench, wrap, count, bias):
    """Return how far the steps, of `count` micro-batches each, move the output.

    `wrap` changes the network in place, and returns its optimizer and its batches.
    """
    layers = [
        nn.Linear(4, 4, bias_attr=False),
        *(TransformerLayer(4, 4, None, None if bias else False) for _ in range(2)),
    ]
    network = filled(nn.Sequential(*layers))
    before = whole(network(paddle.to_tensor(_X)))
    optimizer, batches = wrap(network)
    for index, (x, target) in enumerate(batches):
        with paddle.amp.auto_cast(dtype=bench.half):
            output = network(x)
        (output.astype("float32") * target).sum().backward()
        if (index + 1) % count == 0:
            optimizer.step()
            optimizer.clear_grad()
    with paddle.no_grad():
        return whole(network(split(_X, x.process_mesh if x.is_dist() else None))) - before


def _trains(
    bench,
    subject,
    wrap,
    limit=None,
    count=2,
    bias=True,
):
    def claims():
        clip = limit and nn.ClipGradByGlobalNorm(limit)
        wanted = _moves(bench, lambda network: (_adamw(network, clip), _loader()), count, bias)
        mesh_of(dp=2)
        actual = _moves(bench, wrap, count, bias)
        yield near(
            f"{subject} trains as one rank does", actual, wanted, 4 * ROUNDING[bench.case.dtype]
        )

    yield from contained(subject, claims)


def _batches():
    return dist.shard_dataloader(_loader(), dist.get_mesh(), shard_dims="dp")


def _fully_sharding(is_fused, limit=None, is_auto=False):
    def wrap(network):
        from paddle.distributed.fsdp.fully_shard import fully_shard

        if is_auto:
            dist.enable_auto_dp()
        fully_shard(network, mesh=dist.get_mesh(), enable_tensor_fusion_and_overlap=is_fused)
        return _adamw(network, limit and nn.ClipGradByGlobalNorm(limit)), _batches()

    return wrap


@contract(on=["dp2"], since="3.3.1")
def test_fully_sharded(bench):
    """fully_shard trains as one rank does, with and without fusion."""
    for is_fused, limit in itertools.product((False, True), (None, 2.0)):
        subject = f"fully_shard with fusion={is_fused} and clip={limit}"
        yield from _trains(
            bench,
            subject,
            _fully_sharding(is_fused, limit),
            limit,
            1 if is_fused else 2,
            not is_fused,
        )
    yield from _trains(bench, "fully_shard with auto_dp", _fully_sharding(False, is_auto=True))


@contract(on=["dp2"], since="3.3.1")
def test_fused_accumulation(bench):
    """fully_shard's fused buffers add micro-batches up.

    There are so few buffers that one is still being reduced when the next micro-batch needs it.
    """
    return _trains(
        bench, "fully_shard with fusion and micro-batches", _fully_sharding(True), bias=False
    )


@contract(on=["dp2"], since="3.3.1")
def test_fused_replicas(bench):
    """fully_shard's fused buffers count a whole gradient once.

    The gradients of a Linear with a bias may be whole on each rank already.
    """
    return _trains(bench, "fully_shard with fusion and biases", _fully_sharding(True), count=1)


def _automatic(stage):
    def wrap(network):
        dist.enable_auto_dp()
        if stage is None:
            return _adamw(network), _loader()
        dist.shard_layer(network, mesh := dist.get_mesh())
        sharding = dist.ShardingStage1("dp", mesh) if stage else None
        return dist.shard_optimizer(_adamw(network), sharding), _batches()

    return wrap


@contract(on=["dp2"])
def test_automatic_data_parallel(bench):
    """enable_auto_dp trains as one rank does.

    Each rank computes on its own rows, and only the optimizer knows of the others.
    """
    yield from _trains(bench, "enable_auto_dp of a dense network", _automatic(None))
    yield from _trains(bench, "enable_auto_dp of a placed network", _automatic(0))


@contract(on=["dp2"])
def test_automatic_sharding(bench):
    """enable_auto_dp trains as one rank does under stage 1 too."""
    return _trains(bench, "enable_auto_dp with stage 1", _automatic(1))


@contract(on=["dp2"])
def test_chosen_layout(bench):
    """to_distributed trains as one rank does."""

    def wrap(network):
        config = ToDistributedConfig()
        config.input_spec = [paddle.static.InputSpec([4, 4], "float32")]
        _, optimizer, loader = dist.to_distributed(
            network, _adamw(network), _loader(), 2, 1, config
        )
        return optimizer, loader

    return _trains(bench, "to_distributed", wrap)


@contract(on=["dp2"])
def test_sharding_arguments(bench):
    """A stage finds its axis by name or index, on any mesh."""
    for stage in (1, 2, 3):
        for axis, is_global in (("dp", True), (0, False)):
            mesh = mesh_of(dp=2)
            dist.set_mesh(mesh if is_global else None)
            layer = dist.shard_layer(filled(nn.Linear(4, 4)), mesh)
            sharding = getattr(dist, f"ShardingStage{stage}")(axis, None if is_global else mesh)
            optimizer = dist.shard_optimizer(_adamw(layer), sharding)
            layer(split(_X, mesh, 0)).sum().backward()
            optimizer.step()
            state = optimizer.state_dict()
            moments = [split_dims(state[name]) for name in state if "moment" in name]
            claim = f"stage {stage} on axis {axis!r}, with a global mesh={is_global},"
            yield f"{claim} splits the moments", moments, [[0]] * 4
            wanted = numbers(1, 4) * (1 - 0.125 * 0.01) - 0.125 * 16 / 17
            yield f"{claim} takes the whole batch's step", whole(layer.bias), wanted


@contract(on=["dp2", "tp2"])
def test_accumulation_steps(bench):
    """gradient_accumulation_steps averages in the aligned mode only.

    The argument averages only in the mode that aligns a layout's numbers with one rank's.
    """
    for is_aligned in (False, True):
        weight = bench.parameter()
        optimizer = dist.shard_optimizer(paddle.optimizer.SGD(0.25, [weight]), None, 2)
        with flags(FLAGS_enable_auto_parallel_align_mode=is_aligned):
            for _ in range(2):
                rows = split(np.array([GRADIENT] * 2, np.float32), bench.mesh, 0)
                (rows * weight).sum().backward()
            optimizer.step()
            mode = dist.in_auto_parallel_align_mode()
        wanted = [is_aligned, WEIGHT - GRADIENT / (1 + is_aligned)]
        yield f"gradient_accumulation_steps, aligned={is_aligned}", [mode, whole(weight)], wanted
