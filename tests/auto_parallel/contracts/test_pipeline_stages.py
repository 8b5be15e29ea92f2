"""Pipeline stages that take keywords and pass several tensors, as a language model's do."""

import contextlib

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.auto_parallel.pipelining import schedules
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage

from ampcheck.contracts.bench import WEIGHT, contract
from ampcheck.record.recorder import dtype_name

_MICRO_BATCHES = 4


class _Stage(nn.Layer):
    """Treats its two inputs differently, so that a swap of them or of their gradients shows."""

    def __init__(self, is_last, mesh):
        super().__init__()
        start = nn.initializer.Assign(WEIGHT.astype(np.float32) / 4)
        weight = self.create_parameter(WEIGHT.shape, default_initializer=start)
        self.weight = (
            weight if mesh is None else dist.shard_tensor(weight, mesh, [dist.Replicate()])
        )
        self.is_last = is_last

    def forward(self, hidden, residual, gain):
        hidden, residual = hidden * self.weight * gain + residual, residual * self.weight - hidden
        return hidden * residual if self.is_last else (hidden, residual)


@contextlib.contextmanager
def _as_pipeline(bench):
    """Make each rank a stage, and yield this rank's mesh and the pipeline's group."""
    ranks, before = list(range(bench.case.ranks)), dist.auto_parallel.get_mesh()
    dist.auto_parallel.set_mesh(dist.ProcessMesh([[rank] for rank in ranks], ["pp", "dp"]))
    try:
        yield dist.ProcessMesh([dist.get_rank()], ["dp"]), dist.new_group(ranks)
    finally:
        dist.auto_parallel.set_mesh(before)


def _loss(output, target):
    return (output * target).sum()


def _schedule(kind, layers, group):
    count = len(layers) * group.nranks
    stages = [PipelineStage(layer, index, count, group=group) for index, layer in layers.items()]
    schedule = getattr(schedules, f"Schedule{kind}")
    return schedule(stages if kind == "VPP" else stages[0], _MICRO_BATCHES, _loss)


def _step(schedule, mesh, rows):
    """Run one step, and return the losses. Only the last stage has any."""
    hidden, residual, gain, target = (dist.shard_tensor(x, mesh, [dist.Replicate()]) for x in rows)
    losses = []
    arguments = [hidden, residual] if dist.get_rank() == 0 else []
    schedule.step(*arguments, gain=gain, target=target, losses=losses)
    return losses


def _rows(seed):
    shape = (4, 2 * _MICRO_BATCHES, len(WEIGHT))
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


@contract(on=["dp2", "tp2"])
def test_stage_signatures(bench):
    """Stages pass on keywords, several tensors and their gradients."""
    with _as_pipeline(bench) as (mesh, group):
        for kind, count in (("FThenB", 2), ("1F1B", 2), ("VPP", 4)):
            whole = [_Stage(index == count - 1, None) for index in range(count)]
            own = {i: _Stage(i == count - 1, mesh) for i in range(group.rank, count, 2)}
            schedule = _schedule(kind, own, group)
            for rows in map(_rows, range(2)):  # The second step adds to the first one's gradients.
                losses = _step(schedule, mesh, rows)
                *values, gain, target = map(paddle.to_tensor, rows)
                for layer in whole:
                    values = layer(*values, gain=gain)
                _loss(values, target).backward()
                wanted = (values * target).reshape([_MICRO_BATCHES, -1]).sum(1)
                claim = f"{kind} gives each micro-batch's loss, on the last stage"
                yield claim, losses, wanted if group.rank else []
            claim = f"{kind} passes keywords, several tensors and their gradients"
            yield claim, [own[i].weight.grad for i in own], [whole[i].weight.grad for i in own]


@contract(on=["dp2", "tp2"])
def test_stage_backward(bench):
    """A stage's backward pass runs outside auto_cast.

    A schedule's whole step runs under auto_cast, but hooks and PyLayers must not be cast.
    """
    full, dtypes = paddle.ones([1, 1]), set()
    with _as_pipeline(bench) as (mesh, group):
        layer = _Stage(group.rank == 1, mesh)
        layer.weight.register_hook(lambda _: dtypes.add(dtype_name(paddle.matmul(full, full))))
        with paddle.amp.auto_cast(dtype=bench.half):
            _step(_schedule("1F1B", {group.rank: layer}, group), mesh, _rows(0))
    yield "a stage's backward pass runs outside auto_cast", sorted(dtypes), ["fp32"]
