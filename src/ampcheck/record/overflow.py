"""Puts an overflow into one element of one gradient, on as few ranks as hold that element."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.paddle_internals import gradient_of, local_part
from ampcheck.record.recorder import layout_of
from ampcheck.record.trace import ParameterSpec


def plant_overflow(
    parameters: Mapping[str, Any], specs: Mapping[str, ParameterSpec], turn: int
) -> None:
    """Over a run's turns, visit each stage, each dtype, split and whole, and the ranks."""
    kinds: dict[object, list[str]] = {}
    for name, spec in specs.items():
        if spec.trainable and spec.ranks:
            kinds.setdefault((tuple(spec.ranks), spec.keeps_fp32), []).append(name)
    names = next(itertools.islice(itertools.cycle(kinds.values()), turn, None))
    visit = turn // len(kinds)
    ranks = specs[names[0]].ranks
    chosen_rank = ranks[(visit + turn % len(kinds) - 1) % len(ranks)]
    gradients = [gradient_of(parameters[name]) for name in names]
    if not (gradients := [one for one in gradients if local_part(one) is not None]):
        return
    rarest = min(gradients, key=lambda one: len(_replicas(one, chosen_rank)))
    gradient = [rarest, gradients[-1], gradients[len(gradients) // 2]][visit % 3]
    if dist.get_rank() in _replicas(gradient, chosen_rank):
        local: Any = local_part(gradient)
        poison = np.zeros(local.shape, np.float32)
        poison.flat[-(turn % 2)] = (np.inf, np.nan, -np.inf)[turn % 3]
        with paddle.no_grad():
            local.add_(paddle.to_tensor(poison).astype(local.dtype))


def _replicas(gradient: Any, rank: int) -> list[int]:
    """A real overflow reaches them all."""
    return layout_of(gradient).replicas(rank) if gradient.is_dist() else [rank]
