"""The order in which a schedule runs micro-batches, its arguments, and what a stage refuses."""

import itertools
import types

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import flags, mesh_of, numbers, refusal, refusals, split, whole
from paddle import nn
from paddle.distributed.auto_parallel.pipelining import microbatch, schedules
from paddle.distributed.auto_parallel.pipelining.microbatch import TensorChunkSpec
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage

from ampcheck.contracts.bench import contract


def _pipeline():
    """Return this rank's mesh and the pipeline's group. Each of the two ranks is a stage."""
    return mesh_of(pp=2, dp=1)[dist.get_rank()], dist.new_group([0, 1])


def _loss(output, target):
    return (output * target).sum()


def _schedule(kind, layers, group, micro_batches, **options):
    """`layers` are this rank's. Consecutive stages are on different ranks."""
    stages = [
        PipelineStage(layer, 2 * index + group.rank, 2 * len(layers), group=group)
        for index, layer in enumerate(layers)
    ]
    kind_of = getattr(schedules, f"Schedule{kind}")
    return kind_of(stages if kind == "VPP" else stages[0], micro_batches, _loss, **options)


class _Scale(nn.Layer):
    """Multiplies by its weight, and logs +1 for a forward pass and -1 for a backward pass."""

    def __init__(self, value, mesh=None, log=None):
        super().__init__()
        start = nn.initializer.Constant(value)
        self.weight, self.log = self.create_parameter([1], default_initializer=start), log
        if mesh:
            dist.shard_layer(self, mesh)
        if log is not None:
            self.weight.register_hook(lambda _: log.append(-1))

    def forward(self, x, shift=0):
        if self.log is not None:
            self.log.append(1)
        return x * self.weight + shift


@contract(on=["dp2"])
def test_scheduled_memory(bench):
    """A schedule trains on every micro-batch, and holds as many activations as its kind should.

    FThenB holds all, and 1F1B one for each stage from its own on. VPP holds its warm-up and one
    more, as in Megatron-LM's interleaved schedule.
    """
    (mesh, group), rank = _pipeline(), dist.get_rank()
    situations = [("FThenB", 1, 1), ("FThenB", 1, 3), ("1F1B", 1, 1), ("1F1B", 1, 5)]
    situations += [("VPP", 2, 2), ("VPP", 2, 3), ("VPP", 2, 6), ("VPP", 3, 4)]
    for kind, chunks, count in situations:
        log, values = [], np.array([2, 0.5, -1, 4, 0.25, -2][: 2 * chunks])
        layers = [_Scale(value, mesh, log) for value in values[rank::2]]
        schedule, losses = _schedule(kind, layers, group, count), ["an earlier step's"]
        x = np.arange(1, count + 1, dtype=np.float32)[:, None]
        for _ in range(2):
            log.clear()
            schedule.step(*[split(x, mesh)][rank:], target=split(x, mesh), losses=losses)
        subject, products = (
            f"{kind} of {chunks} chunks and {count} micro-batches",
            x * x * values.prod(),
        )
        wanted = 2 * products.sum() / values[rank::2, None]
        yield f"{subject} gives the gradients", [layer.weight.grad for layer in layers], wanted
        if rank:
            yield f"{subject} replaces the list's losses", losses, products.ravel()
        per_round = count // max(count // 2, 1)
        warm_up = {
            "FThenB": count,
            "1F1B": 1 - rank,
            "VPP": (chunks - 1) * per_round + 2 * (1 - rank),
        }
        held = min(warm_up[kind] + 1, chunks * count)
        yield f"{subject} holds its activations", max(itertools.accumulate(log)), held
    uneven = refusal(_schedule, "VPP", layers, group, 5)
    yield "VPP refuses micro-batches that its rounds do not divide", uneven, "refused"


@contract(on=["dp2"])
def test_few_micro_batches(bench):
    """With fewer micro-batches than ranks, VPP gives the right loss or refuses."""
    (mesh, group), rank = _pipeline(), dist.get_rank()
    layers, losses = [_Scale(2.0, mesh) for _ in range(2)], []
    is_right = refusal(_schedule, "VPP", layers, group, 1) == "refused"
    if not is_right:
        x = split(np.float32([[1234]]), mesh)
        _schedule("VPP", layers, group, 1).step(*[x][rank:], target=x / x, losses=losses)
        is_right = list(map(whole, losses)) == [16 * 1234] * rank
    # A wrong loss comes from memory that was never written, so its value differs between runs.
    yield "VPP with one micro-batch is right or refused", is_right, True


@contract(on=["tp2"])
def test_scheduled_axes(bench):
    """Every schedule cuts and joins along the axes of its chunk specs, also for dense tensors."""
    (_, group), rank = _pipeline(), dist.get_rank()
    x, shift, columns = numbers(1, 2, 4), numbers(2, 2, 4), TensorChunkSpec(1)
    specs = {"kwargs_chunk_spec": {"shift": columns}, "output_merge_spec": columns}
    specs["args_chunk_spec"] = (columns,)[rank:]
    for kind, chunks in (("FThenB", 1), ("1F1B", 1), ("VPP", 2)):
        schedule = _schedule(kind, [_Scale(2.0) for _ in range(chunks)], group, 2, **specs)
        inputs = {"shift": split(shift, None), "target": paddle.ones([2, 1])}
        outputs = [
            schedule.step(*[split(x, None)][rank:], **inputs, return_output=is_wanted)
            for is_wanted in (True, False)
        ]
        wanted = 4**chunks * x + (4**chunks - 1) * shift if rank else None
        yield f"{kind} obeys its chunk specs and return_output", outputs, [wanted, None]


class _Decoder(_Scale):
    """Takes and returns a tuple, as the layers of PaddleNLP's pipelined models do."""

    def forward(self, inputs):
        return (super().forward(inputs[0], 1),)


@contract(on=["dp2"])
def test_built_schedules(bench):
    """get_pipeline_schedule shares a model's layers among the stages, in order."""
    (mesh, group), rank = _pipeline(), dist.get_rank()
    values, x = np.tile([2, 0.5, -1], 4), np.arange(4, dtype=np.float32)[:, None]
    plain, output = [_Decoder(value) for value in values], (split(x, None),)
    for layer in plain:
        output = layer(output)
    _loss(output[0], split(x, None)).backward()
    config = types.SimpleNamespace(num_hidden_layers=12, virtual_pp_degree=2)
    for kind, size in (("FThenB", 6), ("1F1B", 6), ("VPP", 3)):
        layers = nn.LayerList(_Decoder(value, mesh) for value in values)
        model = types.SimpleNamespace(config=config, layers=layers)
        schedule = schedules.get_pipeline_schedule(model, 2, _loss, kind, 2, group)
        schedule.step(input_ids=split(x, mesh), target=split(x, mesh))
        yield f"{kind} is built", type(schedule).__name__, f"Schedule{kind}"
        wanted = [p.weight.grad if i // size % 2 == rank else None for i, p in enumerate(plain)]
        yield f"{kind} trains each stage's layers", [layer.weight.grad for layer in layers], wanted


@contract(on=["dp2"])
def test_shared_parameters(bench):
    """Two stages that share a parameter start from the first one's value, and sum its gradient."""
    (mesh, group), rank = _pipeline(), dist.get_rank()
    x = split(np.float32([[1], [2]]), mesh)
    for kind, given in (("FThenB", {}), ("1F1B", {"group": group})):
        layers = [_Scale(value, dist.get_mesh()[n]) for n, value in enumerate((3.0, 5.0))]
        shared = [{"params": [layer.weight for layer in layers], **given}]
        stage = PipelineStage(layers[rank], rank, 2, group=group, shared_parameters=shared)
        getattr(schedules, f"Schedule{kind}")(stage, 2, _loss).step(*[x][rank:], target=x)
        seen = [layers[rank].weight, layers[rank].weight.grad]
        yield f"{kind} keeps a shared parameter's copies equal", seen, [[3], [2 * 3 * 5]]


@contract(on=["fp16-O1"])
def test_refused_batches(bench):
    """A stage refuses a batch whose shapes or dtypes differ from those of the first."""
    mesh_of(pp=1, dp=1)
    x = paddle.ones([2, 4])

    def second_step(*inputs, **options):
        stage = PipelineStage(_Scale(2.0), 0, 1)
        schedule = schedules.ScheduleFThenB(stage, 2, lambda output, _: output.sum())
        schedule.step(x, target=x)
        schedule.step(*inputs, target=x, **options)

    yield "a batch like the first is accepted", refusal(second_step, 2 * x), "accepted"
    yield from refusals(
        {
            "an input of another shape": lambda: second_step(x[:, :1]),
            "an input of another dtype": lambda: second_step(x.astype("float16")),
            "an output of another shape": lambda: second_step(x, shift=paddle.ones([2, 3, 4])),
            "a tuple for the losses": lambda: second_step(x, losses=()),
            "a stage beyond the last": lambda: PipelineStage(_Scale(2.0), 1, 1),
        }
    )


@contract(on=["dp2"])
def test_aligned_micro_batches(bench):
    """In the aligned mode, each micro-batch has the rows that it has on one rank."""
    rows = np.arange(12, dtype=np.float32)[:, None]
    with flags(FLAGS_enable_auto_parallel_align_mode=True):
        given = (split(rows, mesh_of(dp=2), 0),)
        chunks, _ = microbatch.split_args_kwargs_into_chunks(given, None, 3)
    seen = [np.sort(whole(chunk), 0) for (chunk,) in chunks]
    yield "aligned micro-batches have one rank's rows", seen, np.split(rows, 3)
