"""How a pipeline cuts a batch and joins its outputs, and how a loader feeds its stages."""

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import (
    filled,
    mesh_of,
    numbers,
    refusal,
    split,
    split_dims,
    whole,
)
from paddle import nn
from paddle.distributed.auto_parallel.pipelining import schedules
from paddle.distributed.auto_parallel.pipelining.microbatch import (
    TensorChunkSpec,
    merge_chunks,
    split_args_kwargs_into_chunks,
)
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage
from paddle.io import DataLoader

from ampcheck.contracts.bench import contract, to_numpy
from ampcheck.contracts.rank import contained


@contract
def test_cut_batches(bench):
    """Every row is in one micro-batch, also when their number does not divide."""
    mesh = mesh_of(dp=bench.case.ranks) if bench.mesh else None
    values = np.arange(20 * bench.case.ranks, dtype=np.float32).reshape(-1, 2)
    own = np.split(values, bench.case.ranks)[dist.get_rank()]
    rows = split(values, mesh, 0).astype(bench.half)
    for count in (1, 2, 4, 10):
        arguments, keywords = split_args_kwargs_into_chunks(
            (rows, 3), {"both": [rows, -rows]}, count
        )
        wanted, claim = np.array_split(own, count), f"ten rows in {count} micro-batches"
        yield f"{claim} are all there", [chunk[0] for chunk in arguments], wanted
        yield f"{claim} share what is no tensor", [chunk[1] for chunk in arguments], [3] * count
        yield (
            f"{claim} keep their nesting",
            [chunk["both"] for chunk in keywords],
            [[w, -w] for w in wanted],
        )
        merged = merge_chunks(arguments, None)
        yield f"{claim} join again", [whole(merged[0]), merged[1]], [values, 3]
    by_columns = (TensorChunkSpec(1),)
    arguments, _ = split_args_kwargs_into_chunks((rows,), None, 2, by_columns)
    yield "a chunk spec chooses the axis", [chunk[0] for chunk in arguments], np.split(own, 2, 1)
    yield "a chunk spec joins along its axis", whole(merge_chunks(arguments, by_columns)[0]), values
    too_many = refusal(split_args_kwargs_into_chunks, (rows,), None, len(values) + 1)
    yield "more micro-batches than rows are refused", too_many, "refused"


def _pipelined(bench, kind, batches, trains=True):
    """Train two stages. The loss is a sum, so the micro-batches' sizes do not matter."""
    mesh, rank = mesh_of(pp=2, dp=1)[dist.get_rank()], dist.get_rank()
    plain = [filled(nn.Linear(4, 4, bias_attr=False), seed) for seed in range(2)]
    own = dist.shard_layer(filled(nn.Linear(4, 4, bias_attr=False), rank), mesh)
    stage = PipelineStage(own, rank, 2, group=dist.new_group([0, 1]))
    loss = (lambda output, target: (output.astype("float32") * target).sum()) if trains else None
    schedule = getattr(schedules, f"Schedule{kind}")(stage, 4, loss)
    for rows in batches:
        x, target = numbers(rows, rows, 4), numbers(rows + 1, rows, 4)
        with paddle.amp.auto_cast(dtype=bench.half):
            inputs = [] if rank else [split(x, mesh)]
            output = schedule.step(*inputs, target=split(target, mesh), return_output=True)
        wanted = plain[1](plain[0](split(x, None)))
        (wanted * split(target, None)).sum().backward()
        yield (
            f"{kind} returns the output of {rows} rows, on the last stage",
            output,
            wanted if rank else None,
        )
        yield f"{kind} trains on all {rows} rows", own.weight.grad, plain[rank].weight.grad


@contract(on=["dp2", "tp2"])
def test_scheduled_outputs(bench):
    """A schedule returns the whole batch's output, on the last stage."""
    for kind in ("FThenB", "1F1B"):
        yield from contained(kind, _pipelined, bench, kind, (8, 8))


class _Rows(paddle.io.Dataset):
    def __init__(self, form):
        self.form = form

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.form(np.array([index], np.float32))


class _Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return iter([np.array([index], np.float32)] for index in range(8))


def _first(data, meshes, collate_fn=None, **options):
    loader = DataLoader(data, batch_size=4, collate_fn=collate_fn)
    return next(iter(dist.shard_dataloader(loader, meshes, **options)))


@contract(on=["dp2", "tp2"])
def test_loader_arguments(bench):
    """shard_dataloader sends each input to its stage, dense if asked."""
    mesh, column = mesh_of(dp=2), np.arange(4).reshape(4, 1)
    own = np.split(column, 2)[dist.get_rank()]
    nested = _Rows(lambda row: [[row, 2 * row], 3 * row, 4 * row])
    pair, dense, last = _first(nested, mesh, shard_dims=0, dense_tensor_idx=[[1], [0], []])
    tensors = [*pair, dense, last]
    yield "nested inputs keep their order", tensors, [own * factor for factor in (1, 2, 3, 4)]
    yield (
        "dense_tensor_idx keeps those dense",
        [t.is_dist() for t in tensors],
        [True, False, False, True],
    )
    batch = _first(
        _Rows(lambda row: {"x": row, "y": -row}), mesh, shard_dims="dp", dense_tensor_idx=[[], [0]]
    )
    yield "dense_tensor_idx counts a dict's keys", [batch[k].is_dist() for k in "xy"], [True, False]
    batch = _first(_Rows(lambda row: row), mesh, lambda rows: -np.stack(rows), shard_dims="dp")
    yield "the loader's collate_fn is kept, and may give a bare tensor", whole(batch), -column
    (batch,) = _first(_Stream(), mesh, shard_dims="dp", is_dataset_splitted=True)
    yield "a stream that is split already is read whole", [batch, batch.shape], [column, [8, 1]]
    stages = [dist.ProcessMesh([rank], ["dp"]) for rank in range(2)]
    data = _Rows(lambda row: [[row, 2 * row], 3 * row])
    pair, labels = _first(data, [stages, stages[1]], shard_dims=[["dp", None], "dp"])
    tensors = [*pair, labels]
    yield (
        "each input goes to its own stage",
        [t.process_mesh.process_ids for t in tensors],
        [[0], [1], [1]],
    )
    yield "each input has its own shard_dims", [split_dims(t) for t in tensors], [[0], [None], [0]]
    rank = dist.get_rank()
    yield "each stage reads the same rows", to_numpy(tensors[rank]), column * (rank + 1)
