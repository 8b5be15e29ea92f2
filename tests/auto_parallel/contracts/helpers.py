"""Meshes, test values, claims with a tolerance, and checkpoint folders, for any contract."""

import contextlib
import logging
import shutil
import tempfile
import warnings
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.contracts.bench import whole as whole

ROUNDING = {"fp32": 2.0**-20, "fp16": 2.0**-10, "bf16": 2.0**-7}
"""The relative distance between neighbouring values; for fp32, a few of them."""


def numbers(seed, *shape):
    """Return multiples of 0.5 from -1 to 1. Short sums of their products are exact in half."""
    return (np.random.default_rng(seed).integers(-2, 3, shape) / 2).astype(np.float32)


def filled(layer, seed=0):
    for index, parameter in enumerate(layer.parameters()):
        parameter.set_value(numbers(seed + index, *parameter.shape))
    return layer


def mesh_of(**sizes):
    """Return a mesh of the first ranks, which is the global one until the contract ends."""
    ranks = np.arange(np.prod(list(sizes.values()))).reshape(*sizes.values())
    dist.set_mesh(mesh := dist.ProcessMesh(ranks, list(sizes)))
    return mesh


def split(values, mesh, *dims, grad=False):
    """Each mesh axis splits the tensor dim given for it. The others replicate."""
    dense = paddle.to_tensor(values, stop_gradient=not grad)
    return dense if mesh is None else dist.shard_tensor(dense, mesh, placements(mesh, *dims))


def placements(mesh, *dims):
    dims += (None,) * (mesh.ndim - len(dims))
    return [dist.Replicate() if dim is None else dist.Shard(dim) for dim in dims]


def split_dims(tensor):
    """For each mesh axis: the tensor dim that it splits, "partial" or None."""
    return [
        axis.get_dim() if axis.is_shard() else "partial" if axis.is_partial() else None
        for axis in tensor.placements
    ]


def near(claim, actual, wanted, share):
    """Return a claim that allows each value an error of `share` of the largest wanted one."""
    wanted = np.asarray(wanted, np.float64)
    if actual is None or np.shape(actual) != wanted.shape:
        return claim, actual, wanted
    is_near = np.abs(actual - wanted) <= share * np.abs(wanted).max(initial=0)
    return claim, np.where(is_near, wanted, actual), wanted


def refusal(call, *arguments, **options):
    """Return "refused" if the call raises any exception, and otherwise "accepted"."""
    try:
        call(*arguments, **options)
    except Exception:
        return "refused"
    return "accepted"


def refusals(misuses):
    """Yield a claim for each call, by its description, that it raises."""
    for description, misuse in misuses.items():
        yield f"{description} is refused", refusal(misuse), "refused"


def warns(call, *arguments, **options):
    """Return whether the call warns the user, through `warnings` or any logger."""
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(logging.Logger, "callHandlers") as logged,
    ):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        call(*arguments, **options)
    levels = [entry.args[0].levelno for entry in logged.call_args_list]
    return bool(caught) or max(levels, default=0) >= logging.WARNING


@contextlib.contextmanager
def flags(**values):
    before = paddle.get_flags(list(values))
    paddle.set_flags(values)
    try:
        yield
    finally:
        paddle.set_flags(before)


@contextlib.contextmanager
def shared_folder():
    """Yield a temporary folder that has the same path on every rank."""
    is_alone = dist.get_world_size() == 1
    paths = [tempfile.mkdtemp(prefix="ampcheck-") if dist.get_rank() == 0 else ""]
    try:
        if not is_alone:
            dist.broadcast_object_list(paths, 0)
        yield paths[0]
        if not is_alone:
            dist.barrier()
    finally:
        shutil.rmtree(paths[0], ignore_errors=True)


def save(state, folder, **options):
    """Save and wait: save_state_dict can return before another rank has written the metadata."""
    dist.save_state_dict(dict(state), folder, **options)
    if dist.get_world_size() > 1:
        dist.barrier()
