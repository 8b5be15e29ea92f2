"""dist.parallelize: each plan gives the placements that it promises, and one rank's numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.auto_parallel.intermediate.parallelize import (
    parallelize_model,
    parallelize_optimizer,
)

from ampcheck.paddle_internals import local_part
from ampcheck.train.contracts.bench import Bench, Claims
from ampcheck.train.contracts.kit import (
    ROUNDING,
    contained,
    filled,
    mesh_of,
    near,
    numbers,
    split,
    split_dims,
    whole,
)

_X = numbers(20, 2, 6, 4)
"""Batch, sequence and features, of three sizes so that no two can be swapped unseen."""


def _chain(count: int = 3) -> Any:
    return filled(nn.Sequential(*((name, nn.Linear(4, 4)) for name in "abc"[:count])))


def _planned(network: Any, plan: dict[str, Any]) -> Any:
    return dist.parallelize(network, config={"mp_config": {"parallelize_plan": plan}})[0]


def _like_one_rank(
    bench: Bench,
    subject: str,
    network: Any,
    plain: Any,
    x: Any = _X,
    dim: int | None = 0,
    level: str = "O1",
) -> Claims:
    results = []
    for layer, mesh in ((network, dist.get_mesh()), (plain, None)):
        given = split(x, mesh, dim, grad=x.dtype == np.float32)
        paddle.amp.decorate(layer, None, level, bench.half)
        with paddle.amp.auto_cast(level=level, dtype=bench.half):
            output = layer(given.astype(bench.half) if level == "O2" else given).astype("float32")
        (output * split(numbers(21, *output.shape), mesh)).sum().backward()
        gradients = {f"gradient of {name}": one.grad for name, one in layer.named_parameters()}
        gradients |= {} if given.stop_gradient else {"gradient of the input": given.grad}
        results.append({name: whole(one) for name, one in {"output": output, **gradients}.items()})
    for name, wanted in results[1].items():
        share = 4 * ROUNDING[bench.case.dtype]
        yield near(f"{subject} gives one rank's {name}", results[0].get(name), wanted, share)


def _on_two(experiment: Callable[[Bench], Claims]) -> Callable[[Bench], Claims]:
    def on_a_mesh(bench: Bench) -> Claims:
        if bench.case.tp == 2:
            mesh_of(dp=bench.case.dp, mp=2)
            yield from experiment(bench)

    on_a_mesh.__name__ = experiment.__name__
    return on_a_mesh


def plan_keys(bench: Bench) -> Claims:
    columns, rows = dist.ColWiseParallel, dist.RowWiseParallel
    situations: list[tuple[dict[str, Any], list[int | None]]] = [
        ({"a": columns(), "b": rows()}, [1, 0, 0, None, None, None]),
        ({"[ac]": [columns()]}, [1, 0, None, None, 1, 0]),
        ({"a.weight": columns(), "b.bias": columns()}, [1, None, None, 0, None, None]),
        ({"c.weight": rows(), "": columns()}, [None, None, None, None, 0, None]),
    ]
    for plan, wanted in situations:
        network, subject = _planned(_chain(), plan), f"a plan for {list(plan)}"
        yield (
            f"{subject} splits just those",
            [split_dims(p)[1] for p in network.parameters()],
            wanted,
        )
        yield from _like_one_rank(bench, subject, network, _chain())
    network = _planned(
        nn.Sequential(*(nn.Linear(2, 2, None, False) for _ in range(11))), {"1": rows()}
    )
    split_layers = [index for index, one in enumerate(network) if split_dims(one.weight)[1] == 0]
    yield "a key matches whole names: 1 is not 10", split_layers, [1]


def _watched(layer: Any) -> list[Any]:
    """The shape and the tensor-parallel split of what `forward` gets, after every hook."""
    seen, forward = [], layer.forward

    def watching(x: Any) -> Any:
        seen.extend([x.shape, split_dims(x)[1]])
        return forward(x)

    layer.forward = watching
    return seen


def sequence_plans(bench: Bench) -> Claims:
    begin, end = dist.SequenceParallelBegin, dist.SequenceParallelEnd
    first, second = [[6, 2, 4], 0], [[2, 6, 4], 1]
    kept, turned = [[2, 6, 4], None], [[6, 2, 4], None]
    situations = {
        "Begin and End": ({"a": begin(), "c": end()}, first, kept),
        "Begin and End without a transpose": ({"a": begin(False), "c": end(False)}, second, kept),
        "Enable": ({"b": dist.SequenceParallelEnable()}, first, kept),
        "Disable": ({"a": begin(), "b": dist.SequenceParallelDisable(), "c": end()}, kept, kept),
        "Disable without a transpose": (
            {"a": begin(), "b": dist.SequenceParallelDisable(False), "c": end()},
            turned,
            kept,
        ),
    }
    for name, (plan, *wanted) in situations.items():
        network = _planned(_chain(), plan)
        seen = [_watched(network.b), _watched(network.c)]
        yield from _like_one_rank(bench, name, network, _chain())
        yield f"{name} splits the sequence where it should", seen, wanted


def preparing_plans(bench: Bench) -> Claims:
    def before(process_mesh: Any) -> Any:
        where = [dist.Shard(0), dist.Shard(2)]
        return lambda _, inputs: dist.reshard(2 * inputs[0], process_mesh, where)

    def after(process_mesh: Any) -> Any:
        where = [dist.Shard(0), dist.Replicate()]
        return lambda _, inputs, output: dist.reshard(output, process_mesh, where) - 1

    plans = [dist.PrepareLayerInput(before), dist.RowWiseParallel(), dist.PrepareLayerOutput(after)]
    network, plain = _planned(_chain(), {"b": plans}), _chain()
    plain.b.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    plain.b.register_forward_post_hook(lambda _, inputs, output: output - 1)
    seen = _watched(network.b)
    yield from _like_one_rank(bench, "a list of plans", network, plain)
    yield "PrepareLayerInput gets the layer's mesh", seen, [[2, 6, 4], 2]


def _tied() -> Any:
    network = _chain()
    network.c.weight = network.a.weight
    return network


def tied_plans(bench: Bench) -> Claims:
    plans: list[tuple[dict[str, Any], int | None]] = [
        ({"b": dist.ColWiseParallel()}, None),
        ({"[ac].weight": dist.ColWiseParallel()}, 1),
        ({"[ac]": dist.RowWiseParallel()}, 0),
    ]
    for plan, dim in plans:
        network, subject = _planned(_tied(), plan), f"a plan for {list(plan)}"
        yield f"{subject} keeps a shared weight one", network.c.weight is network.a.weight, True
        yield f"{subject} splits the shared weight as asked", split_dims(network.a.weight)[1], dim
        yield from _like_one_rank(bench, subject, network, _tied())


def embedding_plans(bench: Bench) -> Claims:
    def table() -> Any:
        return filled(nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4)))

    ids = np.array([[0, 5, 1], [7, 2, 5]])
    for plan, dim in ((dist.ColWiseParallel(), 1), (dist.RowWiseParallel(), 0)):
        network, subject = _planned(table(), {"0": plan}), f"an embedding split by dim {dim}"
        yield f"{subject} is so", split_dims(network[0].weight)[1], dim
        yield from _like_one_rank(bench, subject, network, table(), ids)


def _by_width(bench: Bench, level: str = "O2", **options: Any) -> Claims:
    def convolution() -> Any:
        return filled(nn.Sequential(nn.Conv2D(2, 2, **options)), 2)

    form = options.get("data_format", "NCHW")
    x = numbers(22, *({"H": 4, "W": 12}.get(axis, 2) for axis in form))
    network = _planned(convolution(), {"0": dist.ConvParallel()})
    seen, subject = _watched(network[0]), f"ConvParallel with {options}"
    yield from _like_one_rank(bench, subject, network, convolution(), x, None, level)
    is_supported = "dilation" not in options and options.get("stride", 1) in (
        1,
        options["kernel_size"],
    )
    yield (
        f"{subject} splits the width if it can",
        seen[1],
        form.index("W") if is_supported else None,
    )


def spatial_plans(bench: Bench) -> Claims:
    mesh_of(dp=1, mp=bench.case.ranks)
    settings: list[dict[str, Any]] = [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 5, "padding": 2, "data_format": "NHWC"},
        {"kernel_size": 3, "stride": 3},
        {"kernel_size": 3, "padding": 1, "stride": 2},
        {"kernel_size": 3, "padding": 2, "dilation": 2},
    ]
    for options in settings:
        yield from contained(
            str(options), lambda o: _by_width(bench, bias_attr=False, **o), options
        )


def spatial_bias(bench: Bench) -> Claims:
    mesh_of(dp=1, mp=bench.case.ranks)
    return _by_width(bench, kernel_size=3, padding=1)


def spatial_casts(bench: Bench) -> Claims:
    mesh_of(dp=1, mp=bench.case.ranks)
    return _by_width(bench, "O1", kernel_size=3, padding=1, bias_attr=False)


class _Block(nn.Linear):
    def __init__(self, form: Any) -> None:
        super().__init__(4, 4, bias_attr=False)
        self.form = form

    def forward(self, given: Any, shift: Any) -> Any:
        x, other = given.values() if isinstance(given, dict) else given
        outputs = [super().forward(x) + shift, other - x]
        return dict(enumerate(outputs)) if self.form is dict else self.form(outputs)


class _Stack(nn.Layer):
    """`shift` stands for rotary tables or a mask, which every stage reads."""

    def __init__(self, form: Any) -> None:
        super().__init__()
        self.shift = nn.Identity()
        self.blocks = nn.LayerList(_Block(form) for _ in range(3))

    def forward(self, x: Any) -> Any:
        shift, state = self.shift(paddle.full([4], 0.5)), (x, 2 * x)
        for index, block in enumerate(self.blocks):
            state = block(state, shift) if index % 2 else block(state, shift=shift)
        return state[0] + state[1]


def _staged(form: Any, spec: Any, stages: list[int]) -> Claims:
    mesh, plain = mesh_of(pp=2, dp=1, mp=1), filled(_Stack(form))
    config = {"pp_config": {"split_spec": spec, "global_spec": "shift"}}
    network, _ = dist.parallelize(filled(_Stack(form)), None, mesh, config)
    seen = [one.process_mesh.process_ids for one in network.parameters()]
    yield f"split_spec={spec} puts each block on its stage", seen, [[stage] for stage in stages]
    outputs = network(split(_X, mesh[0])), plain(split(_X, None))
    for output in outputs:
        output.sum().backward()
    if dist.get_rank() == 1:
        yield f"a {form.__name__} and a global layer's output cross stages", *outputs
    for one, other in zip(network.parameters(), plain.parameters(), strict=True):
        if local_part(one) is not None:
            yield f"gradients cross stages in a {form.__name__}", one.grad, other.grad


def pipeline_plans(bench: Bench) -> Claims:
    situations = (
        (tuple, "blocks", [0, 0, 1]),
        (list, {"blocks.0": dist.SplitPoint.END}, [0, 1, 1]),
        (dict, ["blocks"], [0, 0, 1]),
    )
    for situation in situations if bench.case.tp == bench.case.ranks == 2 else ():
        yield from contained(f"split_spec={situation[1]}", _staged, *situation)


def pipeline_names(bench: Bench) -> Claims:
    if bench.case.tp != 2 or bench.case.ranks != 2:
        return
    network = nn.Sequential(
        ("block", nn.Linear(2, 2)), ("block2", nn.Linear(2, 2)), ("z", nn.Linear(2, 2))
    )
    config = {"pp_config": {"split_spec": {"block": dist.SplitPoint.END}}}
    dist.parallelize(network, None, mesh_of(pp=2, dp=1, mp=1), config)
    seen = [layer.weight.process_mesh.process_ids for layer in network.children()]
    yield "a stage ends after the named layer, whatever the next is called", seen, [[0], [1], [1]]


def _in_two_calls(bench: Bench, level: int) -> Claims:
    mesh, config = mesh_of(dp=bench.case.ranks), {"dp_config": {"sharding_level": level}}
    networks, optimizers = [parallelize_model(_chain(2), mesh, config), _chain(2)], []
    for network, where in zip(networks, (mesh, None), strict=True):
        optimizer = paddle.optimizer.AdamW(0.25, epsilon=1.0, parameters=network.parameters())
        optimizers.append(parallelize_optimizer(optimizer, mesh, config) if where else optimizer)
        network(split(numbers(20, 4, 4), where, 0)).sum().backward()
        optimizers[-1].step()
    actual, wanted = ([whole(one) for one in network.parameters()] for network in networks)
    yield f"level {level} trains as one rank does", actual, wanted
    moment = next(one for name, one in optimizers[0].state_dict().items() if "moment1" in name)
    seen = [split_dims(moment)[0], split_dims(networks[0].a.weight)[0]]
    yield (
        f"level {level} splits what it should",
        seen,
        [0 if level else None, 0 if level == 3 else None],
    )


def separate_calls(bench: Bench) -> Claims:
    """PaddleNLP parallelizes the model first, and the optimizer once it has made one."""
    for level in range(4) if bench.case.dp > 1 else ():
        yield from contained(f"level {level}", _in_two_calls, bench, level)


def planned_groups(bench: Bench) -> Claims:
    if bench.case.dp == 1:
        return
    mesh, network = mesh_of(dp=bench.case.ranks), _chain(2)
    groups = [
        {"params": network.a.parameters()},
        {"params": network.b.parameters(), "weight_decay": 0.5},
    ]
    optimizer = paddle.optimizer.AdamW(1.0, parameters=groups, weight_decay=0.0)
    network, optimizer = dist.parallelize(
        network, optimizer, mesh, {"dp_config": {"sharding_level": 0}}
    )
    (0 * network(split(numbers(20, 4, 4), mesh, 0))).sum().backward()
    optimizer.step()
    wanted = [numbers(0, 4, 4), 0.5 * numbers(2, 4, 4)]
    yield "parallelize keeps an optimizer's groups", [network.a.weight, network.b.weight], wanted


_TENSOR_PARALLEL = (
    *(plan_keys, sequence_plans, preparing_plans, tied_plans),
    *(embedding_plans, spatial_plans, spatial_bias, spatial_casts),
)
EXPERIMENTS = (
    *map(_on_two, _TENSOR_PARALLEL),
    *(pipeline_plans, pipeline_names, separate_calls, planned_groups),
)
