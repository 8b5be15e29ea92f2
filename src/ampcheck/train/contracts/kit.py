"""What experiments with split tensors share: meshes, numbers, and ways to contain a failure."""

import contextlib
import os
import re
import shutil
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck import paddle_internals
from ampcheck.cases.contracts import NO_ERROR
from ampcheck.train.contracts.bench import Claims, to_numpy

ROUNDING = {"fp32": 2.0**-20, "fp16": 2.0**-10, "bf16": 2.0**-7}
"""The relative distance between neighbouring values; for fp32, a few of them."""


def numbers(seed: int, *shape: int) -> Any:
    """Halves from -1 to 1. Both half dtypes hold short sums of their products exactly."""
    return (np.random.default_rng(seed).integers(-2, 3, shape) / 2).astype(np.float32)


def filled(layer: Any, seed: int = 0) -> Any:
    for index, parameter in enumerate(layer.parameters()):
        parameter.set_value(numbers(seed + index, *parameter.shape))
    return layer


def mesh_of(**sizes: int) -> Any:
    """A mesh of the first ranks, which becomes the global one until the experiment ends."""
    ranks = np.arange(np.prod(list(sizes.values()))).reshape(*sizes.values())
    dist.set_mesh(mesh := dist.ProcessMesh(ranks, list(sizes)))
    return mesh


def split(values: Any, mesh: Any, *dims: int | None, grad: bool = False) -> Any:
    """Each mesh axis splits the tensor dim given for it. The others replicate."""
    dense = paddle.to_tensor(values, stop_gradient=not grad)
    return dense if mesh is None else dist.shard_tensor(dense, mesh, placements(mesh, *dims))


def placements(mesh: Any, *dims: int | None) -> list[Any]:
    dims += (None,) * (mesh.ndim - len(dims))
    return [dist.Replicate() if dim is None else dist.Shard(dim) for dim in dims]


def split_dims(tensor: Any) -> list[int | str | None]:
    """For each mesh axis: the tensor dim that it splits, "partial" or None."""
    return [
        one.get_dim() if one.is_shard() else "partial" if one.is_partial() else None
        for one in tensor.placements
    ]


def whole(tensor: Any) -> Any:
    """All of a tensor, in NumPy. Every rank of its mesh must ask."""
    if tensor is None:
        return None
    with paddle.no_grad():
        if tensor.is_dist():
            tensor = dist.reshard(tensor, tensor.process_mesh, placements(tensor.process_mesh))
        values = to_numpy(tensor)
    return values.astype(np.float32) if values.dtype == np.float16 else values


def near(claim: str, actual: Any, wanted: Any, share: float) -> tuple[str, Any, Any]:
    """A claim that allows each value an error of `share` of the largest wanted one."""
    wanted = np.asarray(wanted, np.float64)
    if actual is None or np.shape(actual) != wanted.shape:
        return claim, actual, wanted
    is_near = np.abs(actual - wanted) <= share * np.abs(wanted).max(initial=0)
    return claim, np.where(is_near, wanted, actual), wanted


def refusal(call: Callable[..., Any], *arguments: Any, **options: Any) -> str:
    """Which exception a misuse gets is Paddle's choice. Silence is not."""
    try:
        call(*arguments, **options)
    except Exception:
        return "refused"
    return "accepted"


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """A loop that never ends raises, and again if that is caught. The launcher ends idle ranks."""

    def give_up(*_: Any) -> None:
        raise TimeoutError(f"it has computed for {seconds:g} s")

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def contained(subject: str, claims: Callable[..., Claims], *arguments: Any) -> Claims:
    """The claims, up to any exception, which is a broken claim itself. Nothing global lasts."""
    mesh = dist.get_mesh()
    with paddle_internals.restoring_globals(), mock.patch.dict(os.environ):
        try:
            yield from claims(*arguments)
        except Exception as error:
            traceback.print_exc()
            frame = traceback.extract_tb(error.__traceback__)[-1]
            summary = re.sub(r"====.*", "", str(error).rpartition("Error Message Summary:")[2])
            line = " ".join(summary.lstrip("-\n").split())
            where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
            yield f"{subject} runs", f"{type(error).__name__} at {where}: {line[:300]}", NO_ERROR
        finally:
            dist.set_mesh(mesh)


@contextlib.contextmanager
def shared_folder() -> Iterator[str]:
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


def save(state: dict[str, Any], folder: str) -> None:
    """save_state_dict can return before another rank has written the metadata."""
    dist.save_state_dict(dict(state), folder)
    if dist.get_world_size() > 1:
        dist.barrier()
