"""Puts an overflow into one element of one gradient, on as few ranks as hold that element."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.record.observer import gradient_of
from ampcheck.record.recorder import local_part, mesh_of

if TYPE_CHECKING:
    from ampcheck.train.dygraph import DygraphTrainer


def plant_overflow(trainer: "DygraphTrainer", step: int) -> None:
    """Over a run's overflows, visit each stage, each dtype, split and whole, and the ranks."""
    turn = trainer.recipe.planted_overflows.index(step)
    kinds: dict[object, list[str]] = {}
    for name, spec in trainer.setup.parameters.items():
        if spec.trainable and spec.ranks:
            kinds.setdefault((tuple(spec.ranks), spec.keeps_fp32), []).append(name)
    names = next(itertools.islice(itertools.cycle(kinds.values()), turn, None))
    visit = turn // len(kinds)
    ranks = trainer.setup.parameters[names[0]].ranks
    chosen_rank = ranks[(visit + turn % len(kinds) - 1) % len(ranks)]
    gradients = [gradient_of(trainer.parameters[name]) for name in names]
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
    """The ranks whose part is a copy of `rank`'s. A real overflow reaches them all."""
    if not gradient.is_dist():
        return [rank]
    mesh = mesh_of(gradient)
    position = np.argwhere(mesh == rank)[0]
    index = tuple(
        slice(None) if placement.is_replicated() else at
        for placement, at in zip(gradient.placements, position, strict=False)
    )
    return [int(replica) for replica in np.ravel(mesh[index])]
