"""Tiny experiments with the arguments and branches of Paddle that no case's training takes.

Each yields claims: what must hold, what Paddle gave, and what NumPy or the documentation says.
checks/contracts.py judges them.
"""

from typing import Any

import numpy as np
import paddle

from ampcheck.cases.case import Case
from ampcheck.launch import heartbeat
from ampcheck.train.contracts import (
    casting,
    clip,
    data,
    optimizer,
    pipeline,
    plans,
    recompute,
    scaler,
    sharding,
    state,
)
from ampcheck.train.contracts.bench import Bench, to_numpy

_AREAS = (scaler, casting, optimizer, clip, recompute, data, state, pipeline, plans, sharding)
EXPERIMENTS = tuple(experiment for area in _AREAS for experiment in area.EXPERIMENTS)


def observe(case: Case, meshes: list[Any]) -> list[list[Any]]:
    """Rows of experiment, claim, actual and wanted. It spends the random state."""
    bench = Bench(case, meshes[0] if meshes else None)
    rows = []
    for experiment in EXPERIMENTS:
        name = experiment.__name__.replace("_", "-")
        rows += [[name, claim, _plain(a), _plain(b)] for claim, a, b in experiment(bench)]
        heartbeat()
    return rows


def _plain(value: Any) -> Any:
    if isinstance(value, paddle.Tensor):
        value = to_numpy(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
