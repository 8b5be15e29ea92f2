"""dist.parallelize's tensor-parallel plans give their placements, and one rank's numbers."""

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import (
    ROUNDING,
    filled,
    mesh_of,
    near,
    numbers,
    split,
    split_dims,
    whole,
)
from paddle import nn

from ampcheck.contracts.bench import contract
from ampcheck.contracts.rank import contained

_X = numbers(20, 2, 6, 4)
"""Batch, sequence and features, of three sizes so that no two can be swapped unseen."""


def _chain(count=3):
    return filled(nn.Sequential(*((name, nn.Linear(4, 4)) for name in "abc"[:count])))


def _planned(network, plan):
    return dist.parallelize(network, config={"mp_config": {"parallelize_plan": plan}})[0]


def _like_one_rank(
    bench,
    subject,
    network,
    plain,
    x=_X,
    dim=0,
    level="O1",
):
    results = []
    for layer, mesh in ((network, dist.get_mesh()), (plain, None)):
        given = split(x, mesh, dim, grad=x.dtype == np.float32)
        paddle.amp.decorate(layer, None, level, bench.half)
        with paddle.amp.auto_cast(level=level, dtype=bench.half):
            output = layer(given.astype(bench.half) if level == "O2" else given).astype("float32")
        (output * split(numbers(21, *output.shape), mesh)).sum().backward()
        gradients = {
            f"gradient of {name}": weight.grad for name, weight in layer.named_parameters()
        }
        gradients |= {} if given.stop_gradient else {"gradient of the input": given.grad}
        results.append(
            {name: whole(tensor) for name, tensor in {"output": output, **gradients}.items()}
        )
    for name, wanted in results[1].items():
        share = 4 * ROUNDING[bench.case.dtype]
        yield near(f"{subject} gives one rank's {name}", results[0].get(name), wanted, share)


@contract(on=["tp2"])
def test_plan_keys(bench):
    """A key names layers or one parameter, in whole or by a pattern."""
    mesh_of(dp=1, mp=2)
    columns, rows = dist.ColWiseParallel, dist.RowWiseParallel
    situations = [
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
    split_layers = [
        index for index, layer in enumerate(network) if split_dims(layer.weight)[1] == 0
    ]
    yield "a key matches whole names: 1 is not 10", split_layers, [1]


def _watched(layer):
    """Return a list that gets the shape and the split of `forward`'s input, after every hook."""
    seen, forward = [], layer.forward

    def watching(x):
        seen.extend([x.shape, split_dims(x)[1]])
        return forward(x)

    layer.forward = watching
    return seen


@contract(on=["tp2"])
def test_sequence_plans(bench):
    """Begin, End, Enable and Disable split the sequence where they should."""
    mesh_of(dp=1, mp=2)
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


@contract(on=["tp2"])
def test_preparing_plans(bench):
    """PrepareLayerInput and PrepareLayerOutput act once, on its mesh."""
    mesh_of(dp=1, mp=2)

    def before(process_mesh):
        where = [dist.Shard(0), dist.Shard(2)]
        return lambda _, inputs: dist.reshard(2 * inputs[0], process_mesh, where)

    def after(process_mesh):
        where = [dist.Shard(0), dist.Replicate()]
        return lambda _, inputs, output: dist.reshard(output, process_mesh, where) - 1

    plans = [dist.PrepareLayerInput(before), dist.RowWiseParallel(), dist.PrepareLayerOutput(after)]
    network, plain = _planned(_chain(), {"b": plans}), _chain()
    plain.b.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    plain.b.register_forward_post_hook(lambda _, inputs, output: output - 1)
    seen = _watched(network.b)
    yield from _like_one_rank(bench, "a list of plans", network, plain)
    yield "PrepareLayerInput gets the layer's mesh", seen, [[2, 6, 4], 2]


def _tied():
    network = _chain()
    network.c.weight = network.a.weight
    return network


@contract(on=["tp2"])
def test_tied_plans(bench):
    """A shared weight stays shared, and is split as asked."""
    mesh_of(dp=1, mp=2)
    plans = [
        ({"b": dist.ColWiseParallel()}, None),
        ({"[ac].weight": dist.ColWiseParallel()}, 1),
        ({"[ac]": dist.RowWiseParallel()}, 0),
    ]
    for plan, dim in plans:
        network, subject = _planned(_tied(), plan), f"a plan for {list(plan)}"
        yield f"{subject} keeps a shared weight shared", network.c.weight is network.a.weight, True
        yield f"{subject} splits the shared weight as asked", split_dims(network.a.weight)[1], dim
        yield from _like_one_rank(bench, subject, network, _tied())


@contract(on=["tp2"])
def test_embedding_plans(bench):
    """An embedding may be split by rows or by columns."""
    mesh_of(dp=1, mp=2)

    def table():
        return filled(nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4)))

    ids = np.array([[0, 5, 1], [7, 2, 5]])
    for plan, dim in ((dist.ColWiseParallel(), 1), (dist.RowWiseParallel(), 0)):
        network, subject = _planned(table(), {"0": plan}), f"an embedding split by dim {dim}"
        yield f"{subject} has that split", split_dims(network[0].weight)[1], dim
        yield from _like_one_rank(bench, subject, network, table(), ids)


def _by_width(bench, level="O2", **options):
    def convolution():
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


@contract(on=["tp2"])
def test_spatial_plans(bench):
    """ConvParallel splits the width where it can."""
    mesh_of(dp=1, mp=bench.case.ranks)
    settings = [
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


@contract(on=["tp2"])
def test_spatial_bias(bench):
    """ConvParallel adds the bias."""
    mesh_of(dp=1, mp=bench.case.ranks)
    return _by_width(bench, kernel_size=3, padding=1)


@contract(on=["tp2"])
def test_spatial_casts(bench):
    """ConvParallel trains at O1."""
    mesh_of(dp=1, mp=bench.case.ranks)
    return _by_width(bench, "O1", kernel_size=3, padding=1, bias_attr=False)
