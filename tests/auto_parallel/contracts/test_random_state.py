"""Dropout, and the random state of each mesh."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.auto_parallel.random import determinate_rng, rng_state

from ampcheck.contracts.bench import contract, to_numpy


@contract
def test_evaluation(bench):
    """eval() turns dropout off, and train() on again."""
    network, ones = nn.Sequential(nn.Dropout(0.5)), bench.tensor(np.ones(64))
    network.eval()
    yield "dropout is off after eval()", network(ones), np.ones(64)
    network.train()
    yield "dropout is on again after train()", np.unique(to_numpy(network(ones))), [0, 2]


@contract(on=["dp2", "tp2"])
def test_mesh_random_state(bench):
    """Each shard draws its own numbers, and the global state stays."""
    split = [dist.Shard(0), dist.Shard(1)]
    name = determinate_rng(dist.get_rank(), process_mesh=bench.mesh, placements=split)
    paddle.seed(1)
    wanted, inside = paddle.rand([4]), []
    paddle.seed(1)
    for _ in range(2):
        with rng_state(name):
            inside.append(paddle.rand([4]).tolist())
    yield "a mesh's random state leaves the global one alone", paddle.rand([4]), wanted
    yield "a mesh's random state moves on", inside[0] != inside[1], True
    everyone = []
    dist.all_gather_object(everyone, tuple(inside[0]))
    yield "each shard draws its own numbers", len(set(everyone)), len(everyone)


@contract(on=["dp2", "tp2"])
def test_random_state_by_mesh(bench):
    """Meshes of one shape draw different numbers.

    Pipeline stages have the same layers on meshes of one shape, and must not start alike.
    """
    meshes = [dist.ProcessMesh([rank], ["dp"]) for rank in range(bench.case.ranks)]
    names = [determinate_rng(dist.get_rank(), None, mesh, [dist.Replicate()]) for mesh in meshes]
    everyone = []
    with rng_state(names[dist.get_rank()]):
        dist.all_gather_object(everyone, tuple(paddle.rand([4]).tolist()))
    yield "each mesh draws its own numbers", len(set(everyone)), len(meshes)
