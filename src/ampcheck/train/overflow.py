"""Puts an overflow into one element of one gradient, on one rank."""

import itertools
from typing import TYPE_CHECKING

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.train.observer import gradient_of
from ampcheck.train.recorder import local_part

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
    split = [name for name in names if trainer.setup.parameters[name].tp_dim is not None]
    name = [(split or names)[0], names[-1], names[len(names) // 2]][visit % 3]
    ranks = trainer.setup.parameters[name].ranks
    if dist.get_rank() != ranks[(visit + turn % len(kinds) - 1) % len(ranks)]:
        return
    if (local := local_part(gradient_of(trainer.parameters[name]))) is not None:
        poison = np.zeros(local.shape, np.float32)
        poison.flat[-(turn % 2)] = (np.inf, np.nan, -np.inf)[turn % 3]
        with paddle.no_grad():
            local.add_(paddle.to_tensor(poison).astype(local.dtype))
