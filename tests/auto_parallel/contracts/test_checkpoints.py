"""Distributed checkpoints of awkward shapes and of every dtype."""

import itertools
import logging
import multiprocessing
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import mesh_of, shared_folder, split
from paddle.distributed.flex_checkpoint.dcp.save_state_dict import clear_async_save_task_queue

from ampcheck.contracts.bench import WEIGHT, contract, to_numpy, whole


@contract(on=["dp2", "tp2"])
def test_uneven_checkpoint(bench):
    """A tensor whose dims do not divide loads under any placement.

    The rows and columns do not divide among the ranks, as a vocabulary often does not.
    """
    mesh = bench.mesh
    full = np.arange(25 * bench.case.ranks**2, dtype=np.float32).reshape(5 * bench.case.ranks, -1)
    full = full[1:, 1:] + 2.0**-10  # not a value of a half dtype
    forms = {"rows": dist.Shard(0), "columns": dist.Shard(1), "whole": dist.Replicate()}
    moves = list(itertools.product(forms, repeat=2))

    def placed(values, form):
        placements = [forms[form] if size > 1 else dist.Replicate() for size in mesh.shape]
        placements[1] = dist.Replicate() if bench.case.dp > 1 else placements[1]
        return dist.shard_tensor(paddle.to_tensor(values), mesh, placements)

    with shared_folder() as folder:
        saved = {f"{old} as {new}": placed(full, old) for old, new in moves}
        dist.save_state_dict({**saved, "dense": paddle.to_tensor(WEIGHT)}, folder)
        for offload in (False, True):
            loaded = {f"{old} as {new}": placed(0 * full, new) for old, new in moves}
            loaded["dense"] = paddle.to_tensor(0 * WEIGHT)
            dist.load_state_dict(dict(loaded), folder, offload=offload)
            for old, new in moves:
                is_same = np.array_equal(
                    to_numpy(loaded[f"{old} as {new}"]), to_numpy(placed(full, new))
                )
                yield f"a tensor saved by {old} loads by {new}, offload={offload}", is_same, True
            yield f"a dense tensor loads, offload={offload}", loaded["dense"], WEIGHT


@contract(on=["dp2", "tp2"])
def test_checkpoint_dtypes(bench):
    """A checkpoint keeps every bit, in every dtype.

    Counters and scalars are saved beside the weights. Each value needs its dtype's last bit.
    """
    values = {"int64": 2**53 + 1, "float64": 1 + 2.0**-52, "float32": 1 + 2.0**-23}
    values |= {"float16": 1 + 2.0**-10, "bfloat16": 2.0**100 * (1 + 2.0**-7)}

    def state(factor):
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


def _state(bench, factor):
    values = (factor * WEIGHT).astype(np.float32)
    return {"split": split(values, bench.mesh, None, 0), "replicated": bench.tensor(values)}


def _loaded(bench, folder, **options):
    state = _state(bench, 0)
    if bench.mesh:
        dist.barrier()
    dist.load_state_dict(dict(state), folder, **options)
    return [whole(tensor) for tensor in state.values()]


@contract(on=["fp16-O1"])
def test_async_save(bench):
    """Each asynchronous save writes the values that the tensors had when it was called.

    It runs on one rank, because each save of each rank starts a process that imports Paddle.
    """
    mesh = mesh_of(dp=1)
    state = {name: split(whole(tensor), mesh) for name, tensor in _state(bench, 1).items()}
    with shared_folder() as folder:
        for number in range(2):
            dist.save_state_dict(dict(state), f"{folder}/{number}", async_save=True)
            for tensor in state.values():
                tensor.scale_(2.0)
        for writer in multiprocessing.active_children():
            writer.join()
        for number in range(2):
            loaded, wanted = _loaded(bench, f"{folder}/{number}"), [2**number * WEIGHT] * 2
            yield f"asynchronous save {number + 1} writes the values of its call", loaded, wanted


@contract(on=["fp16-O1"])
def test_async_retry(bench):
    """An asynchronous save tries again if its process cannot start, and logs each attempt.

    The writer runs in this process, since a new one would have to import Paddle.
    """
    errors = [OSError("no process can be started")] * 2

    def start(writer):
        if errors:
            raise errors.pop()
        writer.run()

    mesh = mesh_of(dp=1)
    state = {name: split(whole(tensor), mesh) for name, tensor in _state(bench, 1).items()}

    with shared_folder() as folder:
        with (
            mock.patch.multiple(multiprocessing.context.SpawnProcess, start=start, exitcode=0),
            mock.patch("time.sleep"),
            mock.patch.object(logging.Logger, "callHandlers") as logged,
        ):
            dist.save_state_dict(state, folder, async_save=True)
            clear_async_save_task_queue()
        yield "the third attempt writes the values", _loaded(bench, folder), [WEIGHT] * 2
    records = [call.args[0] for call in logged.call_args_list]
    messages = {record.getMessage() for record in records if record.levelno >= logging.ERROR}
    yield "each failed attempt has a message of its own", len(messages), 2


def _save_versions(bench, folder):
    for version in (3, 5):
        dist.save_state_dict(_state(bench, version), folder, unique_id=version)


@contract(on=["tp2"])
def test_checkpoint_versions(bench):
    """One folder holds several versions, of which unique_id chooses one."""
    for version in (3, 5):
        with shared_folder() as folder:
            _save_versions(bench, folder)
            loaded = _loaded(bench, folder, unique_id=version)
        yield f"unique_id={version} loads that version", loaded, [version * WEIGHT] * 2


@contract(on=["tp2"])
def test_newest_version(bench):
    """Of several versions in one folder, the newest is loaded by default."""
    with shared_folder() as folder:
        _save_versions(bench, folder)
        try:
            loaded = _loaded(bench, folder)
        finally:  # or the first rank to raise would delete the folder under the other
            dist.barrier()
    yield "the newest version is loaded by default", loaded, [5 * WEIGHT] * 2


@contract(on=["tp2"])
def test_second_load(bench):
    """A second load from one folder gets the version that it asks for."""
    with shared_folder() as folder:
        _save_versions(bench, folder)
        loaded = [_loaded(bench, folder, unique_id=version) for version in (3, 5)]
    yield "a second load gets the version that it asks for", loaded[1], [5 * WEIGHT] * 2


@contract(on=["tp2"], since="3.3.0")
def test_save_arguments(bench):
    """A checkpoint loads alike whichever ranks have written it."""
    for options in ({"save_replicas": True}, {"coordinator_rank": 1}):
        with shared_folder() as folder:
            dist.save_state_dict(_state(bench, 1), folder, **options)
            loaded = _loaded(bench, folder)
        yield f"a checkpoint saved with {options} loads", loaded, [WEIGHT] * 2
