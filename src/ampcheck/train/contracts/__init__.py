"""Tiny experiments with the arguments and branches of Paddle that no case's training takes.

Each yields claims: what must hold, what Paddle gave, and what NumPy or the documentation says.
checks/contracts.py judges them.
"""

import importlib
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.jit.dy2static.utils import get_temp_dir

from ampcheck.cases.contracts import NO_ERROR, why_absent
from ampcheck.cases.recipe import CONTRACT_MARK, RunSpec
from ampcheck.launch import heartbeat
from ampcheck.train.contracts.bench import Bench, Claims, to_numpy
from ampcheck.train.contracts.kit import contained, cpu_limit

_CPU_SECONDS = 60
"""For one experiment, which takes less than one."""
_AREAS = (
    *("scaler", "casting", "optimizer", "clip", "recompute", "data", "state", "pipeline", "plans"),
    *("sharding", "buffers", "routines", "layers", "losses", "amp_tools", "tensors"),
    *("parallelize", "micro_batches", "data_parallel", "static_modes"),
)
"""`state` comes before each rank makes meshes of its own, which Paddle numbers as it meets them."""
EXPERIMENTS = {
    experiment.__name__.replace("_", "-"): experiment
    for area in _AREAS
    for experiment in importlib.import_module(f"{__name__}.{area}").EXPERIMENTS
}


def observe(spec: RunSpec, meshes: list[Any]) -> list[list[Any]]:
    """Rows of experiment, claim, actual and wanted. It spends the random state."""
    bench = Bench(spec.case, meshes[0] if meshes else None)
    rows = []
    for name, experiment in EXPERIMENTS.items():
        if why_absent(name, paddle.__version__):
            continue
        if name in spec.lost_contracts:
            rows.append([name, "the experiment ends", spec.lost_contracts[name], NO_ERROR])
            continue
        print(f"{CONTRACT_MARK}{name}", flush=True)
        with cpu_limit(_CPU_SECONDS):
            rows += [[name, *row] for row in contained("the experiment", _read, experiment, bench)]
        heartbeat()
    shutil.rmtree(get_temp_dir(), ignore_errors=True)  # to_static's, which forked ranks would leave
    return rows


def _read(experiment: Callable[[Bench], Claims], bench: Bench) -> Claims:
    """Reading a tensor can raise too."""
    return ((claim, _plain(a), _plain(b)) for claim, a, b in experiment(bench))


def _plain(value: Any) -> Any:
    if isinstance(value, paddle.Tensor):
        value = to_numpy(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
