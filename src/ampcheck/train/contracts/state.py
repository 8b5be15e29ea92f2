"""Random state and checkpoints, in situations that a case's training does not meet."""

import itertools
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.auto_parallel.random import determinate_rng, rng_state

from ampcheck.train.contracts.bench import WEIGHT, Bench, Claims, to_numpy
from ampcheck.train.contracts.kit import shared_folder


def evaluation(bench: Bench) -> Claims:
    network, ones = nn.Sequential(nn.Dropout(0.5)), bench.tensor(np.ones(64))
    network.eval()
    yield "dropout is off after eval()", network(ones), np.ones(64)
    network.train()
    yield "dropout is on again after train()", np.unique(to_numpy(network(ones))), [0, 2]


def mesh_random_state(bench: Bench) -> Claims:
    if bench.mesh is None:
        return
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
    everyone: list[Any] = []
    dist.all_gather_object(everyone, tuple(inside[0]))
    yield "each shard draws its own numbers", len(set(everyone)), len(everyone)


def random_state_by_mesh(bench: Bench) -> Claims:
    """Pipeline stages have the same layers on meshes of one shape, and must not start alike."""
    if bench.mesh is None:
        return
    meshes = [dist.ProcessMesh([rank], ["dp"]) for rank in range(bench.case.ranks)]
    names = [determinate_rng(dist.get_rank(), None, mesh, [dist.Replicate()]) for mesh in meshes]
    everyone: list[Any] = []
    with rng_state(names[dist.get_rank()]):
        dist.all_gather_object(everyone, tuple(paddle.rand([4]).tolist()))
    yield "each mesh draws its own numbers", len(set(everyone)), len(meshes)


def uneven_checkpoint(bench: Bench) -> Claims:
    """The rows and columns do not divide among the ranks, as a vocabulary often does not."""
    if (mesh := bench.mesh) is None:
        return
    whole = np.arange(25 * bench.case.ranks**2, dtype=np.float32).reshape(5 * bench.case.ranks, -1)
    whole = whole[1:, 1:] + 2.0**-10  # not a value of a half dtype
    forms = {"rows": dist.Shard(0), "columns": dist.Shard(1), "whole": dist.Replicate()}
    moves = list(itertools.product(forms, repeat=2))

    def placed(values: Any, form: str) -> Any:
        placements = [forms[form] if size > 1 else dist.Replicate() for size in mesh.shape]
        placements[1] = dist.Replicate() if bench.case.dp > 1 else placements[1]
        return dist.shard_tensor(paddle.to_tensor(values), mesh, placements)

    with shared_folder() as folder:
        saved = {f"{old} as {new}": placed(whole, old) for old, new in moves}
        dist.save_state_dict({**saved, "dense": paddle.to_tensor(WEIGHT)}, folder)
        for offload in (False, True):
            loaded = {f"{old} as {new}": placed(0 * whole, new) for old, new in moves}
            loaded["dense"] = paddle.to_tensor(0 * WEIGHT)
            dist.load_state_dict(dict(loaded), folder, offload=offload)
            for old, new in moves:
                is_same = np.array_equal(
                    to_numpy(loaded[f"{old} as {new}"]), to_numpy(placed(whole, new))
                )
                yield f"a tensor saved by {old} loads by {new}, offload={offload}", is_same, True
            yield f"a dense tensor loads, offload={offload}", loaded["dense"], WEIGHT


def checkpoint_dtypes(bench: Bench) -> Claims:
    """Counters and scalars are saved beside the weights. Each value needs its dtype's last bit."""
    if bench.mesh is None:
        return
    values = {"int64": 2**53 + 1, "float64": 1 + 2.0**-52, "float32": 1 + 2.0**-23}
    values |= {"float16": 1 + 2.0**-10, "bfloat16": 2.0**100 * (1 + 2.0**-7)}

    def state(factor: int) -> dict[str, Any]:
        return {
            f"{dtype} of shape {shape}": bench.placed(
                paddle.to_tensor(np.full(shape, factor * value)).astype(dtype)
            )
            for dtype, value in values.items()
            for shape in ([], [2])
        }

    saved, loaded = state(1), state(0)
    with shared_folder() as folder:
        dist.save_state_dict(dict(saved), folder)
        dist.load_state_dict(dict(loaded), folder)
    for name, tensor in loaded.items():
        is_same = np.array_equal(to_numpy(tensor), to_numpy(saved[name]))
        yield f"a checkpoint keeps every bit of a tensor in {name}", is_same, True


EXPERIMENTS = (
    *(evaluation, mesh_random_state, random_state_by_mesh),
    *(uneven_checkpoint, checkpoint_dtypes),
)
