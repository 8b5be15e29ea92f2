"""Runs contracts on the ranks, and writes down their claims. It judges nothing."""

import contextlib
import os
import random
import re
import shutil
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import cast
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.jit.dy2static.utils import get_temp_dir

from ampcheck.batch_runner.rank import run_tasks
from ampcheck.contracts.bench import Bench, Claims, to_numpy, whole
from ampcheck.contracts.catalogue import SETUPS
from ampcheck.contracts.claims import NO_ERROR, Claim
from ampcheck.launch import load_function
from ampcheck.paddle_internals.process import forget_checkpoint_metadata, restoring_globals
from ampcheck.paddle_types import Tensor
from ampcheck.train.partition import stage_meshes

_CPU_SECONDS = 60
"""The limit for one contract. Most take well under a second."""
_MESSAGE_LENGTH = 300


def run(payload: object) -> None:
    run_tasks(payload, list[str], _run_contract)
    shutil.rmtree(get_temp_dir(), ignore_errors=True)  # a forked rank would leave to_static's files


def _run_contract(task: Sequence[str]) -> list[tuple[str, object, object]]:
    with _cpu_limit(_CPU_SECONDS):
        return list(contained("the contract", _claims_of, *task))


def _claims_of(function: str, setup: str) -> Claims:
    case = SETUPS[setup]
    bench = Bench(case, stage_meshes(case)[0] if case.ranks > 1 else None)
    broken = []
    for claim in _evaluated(function, bench):
        yield claim
        broken += [] if Claim(0, *claim).holds else [claim]
    if bench.mesh is not None and bench.parameters:
        for text, *values in _evaluated(function, Bench(case, bench.mesh, splits=True)):
            if (text, *values) not in broken:  # one fault is reported once
                yield f"with split parameters, {text}", values[0], values[1]


def _evaluated(function: str, bench: Bench) -> Claims:
    for seed in (paddle.seed, np.random.seed, random.seed):
        seed(0)
    read = whole if bench.splits else to_numpy
    with _restoring_state():
        for claim, actual, wanted in cast(Claims, load_function(function)(bench)):
            yield claim, _plain(actual, read), _plain(wanted, read)


def _plain(value: object, read: Callable[[Tensor], object]) -> object:
    if isinstance(value, paddle.Tensor):
        value = read(value)
    if isinstance(value, list | tuple):
        return [_plain(item, read) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def contained(subject: str, claims: Callable[..., Claims], *arguments: object) -> Claims:
    """Yield the claims, turn an exception into a broken claim, and then restore global state."""
    with _restoring_state():
        try:
            yield from claims(*arguments)
        except Exception as error:
            traceback.print_exc()
            yield f"{subject} runs", _described(error), NO_ERROR


@contextlib.contextmanager
def _restoring_state() -> Iterator[None]:
    mesh = dist.get_mesh()
    with restoring_globals(), mock.patch.dict(os.environ):
        try:
            yield
        finally:
            dist.set_mesh(mesh)
            forget_checkpoint_metadata()


def _described(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    summary = re.sub(r"====.*", "", str(error).rpartition("Error Message Summary:")[2])
    line = " ".join(summary.lstrip("-\n").split())[:_MESSAGE_LENGTH]
    return f"{type(error).__name__} at {os.path.basename(frame.filename)}:{frame.lineno}: {line}"


@contextlib.contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Raise in an endless loop, and again if that is caught. The launcher ends only idle ranks."""

    def give_up(*_: object) -> None:
        raise TimeoutError(f"the contract has computed for {seconds:g} s")

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
