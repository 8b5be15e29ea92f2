"""Feeds the batches through dist.shard_dataloader, and records which rows this rank read."""

import functools
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.data.batches import training_batch
from ampcheck.record.probes import LoaderRows
from ampcheck.train.trainer import Trainer

SHUFFLED_BATCHES = 4


class _Rows(paddle.io.Dataset):
    """Every step's batch, one after another."""

    def __init__(self, trainer: Trainer, steps: int) -> None:
        draw = functools.partial(training_batch, trainer.model, trainer.recipe)
        self.batch = functools.lru_cache(maxsize=2)(draw)
        self.batch_rows = len(self.batch(0)[0])
        self.length = steps * self.batch_rows
        self.read: list[int] = []

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        self.read.append(int(index))
        step, row = divmod(index, self.batch_rows)
        return [np.asarray(array[row]) for array in self.batch(step)]


class ShardedLoader:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.rows = _Rows(trainer, trainer.recipe.steps)
        self.batch_size = self.rows.batch_rows // trainer.case.micro_batches
        self.loader = self._shard(self.rows, shuffle=False)
        self.batches = iter(self.loader)

    def next(self) -> tuple[Any, Any]:
        inputs, labels = next(self.batches)
        return inputs, labels

    def observe(self) -> LoaderRows:
        """Return the rows read. Training needs a fixed order, so a second loader shuffles."""
        rows = _Rows(self.trainer, SHUFFLED_BATCHES)
        loader, epochs = self._shard(rows, shuffle=True), []
        for epoch in range(2):
            loader.batch_sampler.set_epoch(epoch)
            rows.read = []
            for _ in loader():
                pass
            epochs.append(rows.read)
        return LoaderRows(self.rows.read, len(self.rows), epochs, len(rows))

    def _shard(self, rows: _Rows, shuffle: bool) -> Any:
        loader = paddle.io.DataLoader(rows, batch_size=self.batch_size, shuffle=shuffle)
        meshes = self.trainer.meshes
        ends = [meshes[0], meshes[-1]] if len(meshes) > 1 else meshes[0]
        return dist.shard_dataloader(loader, ends, shard_dims="dp")
