"""Puts an overflow into one element of one gradient, only on the ranks that hold that element."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.paddle_internals.tensors import gradient_of, local_part
from ampcheck.paddle_types import Array, Tensor
from ampcheck.record.recorder import layout_of
from ampcheck.record.trace import ParameterSpec

_T = TypeVar("_T")


def plant_overflow(
    parameters: Mapping[str, Tensor], specs: Mapping[str, ParameterSpec], turn: int
) -> None:
    """Plant the run's overflow number `turn`. Turns cycle through stages, dtypes and ranks."""
    kinds: dict[object, list[str]] = {}
    for name, spec in specs.items():
        if spec.trainable and spec.ranks:
            kinds.setdefault((tuple(spec.ranks), spec.keeps_fp32), []).append(name)
    names = next(itertools.islice(itertools.cycle(kinds.values()), turn, None))
    visit = turn // len(kinds)
    ranks = specs[names[0]].ranks
    chosen_rank = ranks[(visit + turn % len(kinds) - 1) % len(ranks)]
    gradients = [gradient_of(parameters[name]) for name in names]
    if not (gradients := [grad for grad in gradients if local_part(grad) is not None]):
        return
    gradient = choose_gradient(gradients, visit, lambda grad: _replicas(grad, chosen_rank))
    if dist.get_rank() in _replicas(gradient, chosen_rank):
        local: Tensor = local_part(gradient)
        addend = np.zeros(local.shape, np.float32)
        set_non_finite(addend, turn)
        with paddle.no_grad():
            local.add_(paddle.to_tensor(addend).astype(local.dtype))


def choose_gradient(gradients: Sequence[_T], visit: int, replicas: Callable[[_T], list[int]]) -> _T:
    """On successive visits, return the gradient with the fewest replicas, the last, the middle."""
    least_replicated = min(gradients, key=lambda gradient: len(replicas(gradient)))
    return [least_replicated, gradients[-1], gradients[len(gradients) // 2]][visit % 3]


def set_non_finite(values: Array, turn: int) -> None:
    """Set the first or the last element to inf, NaN or -inf, depending on `turn`."""
    values.flat[-(turn % 2)] = (np.inf, np.nan, -np.inf)[turn % 3]


def _replicas(gradient: Tensor, rank: int) -> list[int]:
    """Return the ranks that a real overflow on `rank` would reach too."""
    return layout_of(gradient).replicas(rank) if gradient.is_dist() else [rank]
