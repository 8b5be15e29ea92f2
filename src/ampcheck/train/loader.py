"""Feeds the batches through dist.shard_dataloader, and records which rows this rank read."""

import functools
from collections.abc import Iterator

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.data.batches import training_batch
from ampcheck.paddle_types import Array, Tensor
from ampcheck.record.probes import LoaderRows
from ampcheck.train.trainer import Trainer


class _Rows(paddle.io.Dataset):
    """Every step's batch, one after another."""

    def __init__(self, trainer: Trainer) -> None:
        draw = functools.partial(training_batch, trainer.model, trainer.recipe)
        self.batch = functools.lru_cache(maxsize=2)(draw)
        self.batch_rows = len(self.batch(0)[0])
        self.log = LoaderRows([], trainer.recipe.steps * self.batch_rows)

    def __len__(self) -> int:
        return self.log.rows

    def __getitem__(self, index: int) -> list[Array]:
        self.log.read.append(int(index))
        step, row = divmod(index, self.batch_rows)
        return [np.asarray(array[row]) for array in self.batch(step)]


def sharded_batches(trainer: Trainer) -> tuple[Iterator[list[Tensor]], LoaderRows]:
    """Return the micro-batches of all steps, and the log of the rows that they have read."""
    rows, meshes = _Rows(trainer), trainer.meshes
    loader = paddle.io.DataLoader(rows, batch_size=rows.batch_rows // trainer.case.micro_batches)
    ends = [meshes[0], meshes[-1]] if len(meshes) > 1 else meshes[0]
    return iter(dist.shard_dataloader(loader, ends, shard_dims="dp")), rows.log
