"""Data sets that do not divide evenly, and the other ways to feed shard_dataloader."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.io import DataLoader, DistributedBatchSampler

from ampcheck.contracts.bench import contract, to_numpy


class _Numbers(paddle.io.Dataset):
    def __init__(self, length, form=lambda row: [row]):
        self.length, self.form = length, form

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.form(np.array(index, np.float32))


@contract(on=["fp16-O1"])
def test_uneven_sampler(bench):
    """No rank ends early when rows do not divide, and drop_last is obeyed.

    Ten rows for three ranks: the first two are repeated, so that no rank ends early.
    """
    dealt = [[[0, 1, 2], [9]], [[3, 4, 5], [0]], [[6, 7, 8], [1]]]
    for drop_last in (False, True):
        samplers = [
            DistributedBatchSampler(_Numbers(10), 3, 3, r, False, drop_last) for r in range(3)
        ]
        wanted = [batches[: 2 - drop_last] for batches in dealt]
        yield f"a short last batch obeys drop_last={drop_last}", list(map(list, samplers)), wanted
        yield "a sampler knows its length", list(map(len, samplers)), list(map(len, wanted))


@contract(on=["fp16-O1"])
def test_epochs(bench):
    """Each epoch has a new order, which set_epoch brings back."""
    running, resumed = (DistributedBatchSampler(_Numbers(32), 4, 2, 1, True) for _ in range(2))
    first, second = list(running), list(running)
    yield "each epoch has a new order without set_epoch", first != second, True
    resumed.set_epoch(1)
    yield "set_epoch brings back that epoch's order", list(resumed), second


@contract(on=["fp16-O1"])
def test_plain_loader(bench):
    """A shuffled epoch has each row once, and drop_last is obeyed."""
    for drop_last in (False, True):
        loader = DataLoader(_Numbers(5), batch_size=2, drop_last=drop_last)
        wanted = [[0, 1], [2, 3], [4]][: 3 - drop_last]
        actual = [len(loader), [batch[0] for batch in loader]]
        yield f"DataLoader obeys drop_last={drop_last}", actual, [len(wanted), wanted]
    shuffled = DataLoader(_Numbers(32), batch_size=32, shuffle=True)
    first, second = (next(iter(shuffled))[0].tolist() for _ in range(2))
    yield "a shuffled epoch has each row once", sorted(first), list(range(32))
    yield "a shuffled DataLoader has a new order each epoch", first != second, True


@contract(on=["dp2", "tp2"])
def test_sharded_loader(bench):
    """shard_dataloader splits lists and dicts once, and restarts each epoch."""
    parts = bench.case.dp
    part = dist.get_rank() // bench.case.tp
    own = [[2 * part, 2 * part + 1], [2 * parts + part]]

    def shard(loader, **options):
        return dist.shard_dataloader(loader, bench.mesh, **{"shard_dims": "dp", **options})

    def rows(loader):
        return [to_numpy(batch[0]) for batch in loader]

    numbers = _Numbers(3 * parts)
    for drop_last in (False, True):
        loader = shard(DataLoader(numbers, batch_size=2 * parts, drop_last=drop_last))
        wanted = own[: 2 - drop_last]
        claim = f"shard_dataloader obeys drop_last={drop_last}"
        yield claim, [len(loader), rows(loader)], [len(wanted), wanted]
    loader = shard(DataLoader(numbers, batch_size=2 * parts))
    for way, start in (("iter", iter), ("a call", lambda loader: loader())):
        next(start(loader))
        yield f"{way} starts a loader again", to_numpy(next(start(loader))[0]), own[0]

    shuffled = shard(DataLoader(_Numbers(16 * parts), batch_size=16 * parts, shuffle=True))
    first, second = (rows(shuffled())[0].tolist() for _ in range(2))
    yield "a shuffled shard_dataloader has a new order each epoch", first != second, True

    sampler = DistributedBatchSampler(numbers, 2, parts, part)
    loader = shard(DataLoader(numbers, batch_sampler=sampler))
    yield "a DistributedBatchSampler is not split again", rows(loader), own
    for options, count in (({"is_dataset_splitted": True}, 2 * parts), ({"shard_dims": None}, 2)):
        (batch,) = next(iter(shard(DataLoader(_Numbers(2), batch_size=2), **options)))
        yield f"with {options} a rank reads it all", [batch, batch.shape], [[0, 1], [count]]

    keyed = _Numbers(2 * parts, lambda row: {"y": -row, "x": row, "both": [row, 2 * row]})
    loader = shard(DataLoader(keyed, batch_size=2 * parts), input_keys=["x", "y", "both"])
    batch, mine = next(iter(loader)), np.array(own[0])
    tensors = [batch["x"], batch["y"], *batch["both"]]
    yield "a dict's entries keep their keys", tensors, [mine, -mine, mine, 2 * mine]
    yield (
        "a dict's entries are split by rows",
        [tensor.shape for tensor in tensors],
        [[2 * parts]] * 4,
    )
