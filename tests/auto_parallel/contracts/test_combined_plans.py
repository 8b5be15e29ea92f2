"""dist.parallelize with context parallelism, with several settings at once, and with bad ones."""

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import filled, mesh_of, numbers, refusals, split, split_dims, warns, whole
from paddle import nn
from paddle.distributed.auto_parallel.intermediate.parallelize import (
    parallelize_model,
    parallelize_optimizer,
)

from ampcheck.contracts.bench import contract, to_numpy


class _Probe(nn.Layer):
    """Keeps the arguments that it gets after every hook, and returns the first."""

    def forward(self, *inputs, **options):
        self.inputs, self.options = list(inputs), options
        return inputs[0]


def _chain(count):
    return filled(nn.Sequential(*(nn.Linear(4, 4, bias_attr=False) for _ in range(count))))


def _stages(network):
    return [parameter.process_mesh.process_ids[0] for parameter in network.parameters()]


@contract(on=["tp2"])
def test_context_plans(bench):
    """The context-parallel plans share out the sequence, and all2all trades it for the heads."""
    mesh, rank = mesh_of(sep=2, mp=1), dist.get_rank()
    ids, heads = np.arange(16).reshape(2, 8), numbers(0, 1, 4, 2, 3)
    # p2p pairs an early part with a late one, so that causal attention is balanced.
    positions = {"all2all": [[0, 1, 2, 3], [4, 5, 6, 7]], "p2p": [[0, 1, 6, 7], [2, 3, 4, 5]]}
    for backend, others in (("all2all", {}), ("p2p", {"mp_config": {"parallelize_plan": {}}})):
        plan = {"0": dist.PrepareContextParallel(backend), "1": dist.ContextParallel(backend)}
        config = {"cp_config": {"parallelize_plan": plan}, **others}
        (first, attention), _ = dist.parallelize(
            nn.LayerList([_Probe(), _Probe()]), None, mesh, config
        )
        first(split(ids, mesh), split(-ids, mesh))
        own = ids[:, positions[backend][rank]]
        yield f"{backend} shares out the sequence", first.inputs, [own, -own]
        output = attention(split(heads, mesh, 1), split(-heads, mesh, 1))
        own = np.split(heads, 2, 2 if backend == "all2all" else 1)[rank]
        yield f"{backend} gives attention its part", attention.inputs, [own, -own]
        yield f"{backend} returns to a split sequence", output, np.split(heads, 2, 1)[rank]
    yield "p2p tells attention to use the ring", attention.options.get("backend"), "p2p"


@contract(on=["tp2"])
def test_even_stages(bench):
    """A prefix shares its layers evenly among the stages, and the first stages get the rest."""
    for count, stages in ((2, 2), (6, 3), (8, 3), (7, 4)):
        network = nn.Sequential(("blocks", _chain(count)))
        config = {"pp_config": {"split_spec": "blocks"}}
        warned = warns(dist.parallelize, network, config=config, mesh=mesh_of(pp=stages, dp=1))
        parts = np.array_split(np.arange(count), stages)
        wanted = [stage for stage, part in enumerate(parts) for _ in part]
        yield f"{count} layers go to {stages} stages", _stages(network), wanted
        yield f"{count} layers on {stages} stages warn if uneven", warned, count % stages > 0


class _Tables(nn.Layer):
    """A global layer gives every stage a pair of tables."""

    def __init__(self):
        super().__init__()
        self.tables, self.blocks = nn.Identity(), nn.LayerList([_Probe(), _Probe()])


@contract(on=["tp2"])
def test_global_outputs(bench):
    """A global layer's outputs reach each stage's own mesh, in the container that they had."""
    mesh, rank, values = mesh_of(pp=2, dp=1, mp=1), dist.get_rank(), numbers(0, 4)
    config = {"pp_config": {"split_spec": "blocks", "global_spec": ["tables"]}}
    network, _ = dist.parallelize(_Tables(), config=config)
    for form in (tuple, list):
        tables = network.tables(form([split(values, None), split(-values, mesh), None]))
        yield f"a {form.__name__} stays one", type(tables).__name__, form.__name__
        yield (
            "the tables are on all ranks",
            [t.process_mesh.process_ids for t in tables[:2]],
            [[0, 1]] * 2,
        )
        for block in network.blocks:
            block(*tables, 3)
        *seen, nothing, number = network.blocks[rank].inputs
        yield "a stage gets the tables", [*seen, nothing, number], [values, -values, None, 3]
        yield "the tables are on its mesh", [t.process_mesh.process_ids for t in seen], [[rank]] * 2


def _tied():
    network = _chain(3)
    network[2].weight = network[0].weight
    return network


@contract(on=["dp2"])
def test_all_settings(bench):
    """Pipeline, tensor and data settings act together, on a weight that two stages share."""
    mesh, x, results = mesh_of(pp=2, dp=1, mp=1), numbers(5, 2, 4), []
    config = {
        "pp_config": {"split_spec": {"0": dist.SplitPoint.END}},
        "mp_config": {"parallelize_plan": {"1": dist.ColWiseParallel()}},
        "dp_config": {"sharding_level": "0"},
    }
    for where in (None, mesh[0]):
        network = _tied()
        optimizer = paddle.optimizer.SGD(0.25, network.parameters())
        if where:
            network, optimizer = dist.parallelize(network, optimizer, mesh, config)
        for _ in range(2):
            network(split(x, where)).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        results.append(to_numpy(network[dist.get_rank()].weight))
    yield "each stage's weight trains as on one rank", *results[::-1]
    yield "the shared weight stays shared", network[2].weight is network[0].weight, True
    seen = [_stages(network), split_dims(network[1].weight)]
    yield "a planned layer is split on its own stage", seen, [[0, 1], [None, 1]]


@contract(on=["dp2"])
def test_ignored_settings(bench):
    """parallelize warns of a setting that has no effect or that replaces the global mesh."""
    mesh, other = mesh_of(dp=2, mp=1), dist.ProcessMesh([[0, 1]], ["dp", "mp"])
    plain = {"dp_config": {"sharding_level": 0}}

    def optimized(mesh, config):
        layer = dist.shard_layer(nn.Linear(2, 2), mesh)
        parallelize_optimizer(paddle.optimizer.SGD(0.25, layer.parameters()), mesh, config)

    calls = {
        "parallelize": lambda mesh, config: dist.parallelize(_chain(1), None, mesh, config),
        "parallelize_model": lambda mesh, config: parallelize_model(_chain(1), mesh, config),
        "parallelize_optimizer": optimized,
    }
    situations = {
        "a complete config": (mesh, plain, False),
        "no global mesh": (None, plain, False),
        "another global mesh": (other, plain, True),
        "no config": (mesh, None, True),
        "no sharding level": (mesh, {"dp_config": {}}, True),
    }
    for name, call in calls.items():
        for situation, (before, config, should_warn) in situations.items():
            dist.set_mesh(before)
            seen = [warns(call, mesh, config), dist.get_mesh() == mesh]
            yield f"{name} with {situation} warns if it should", seen, [should_warn, True]
    plans = {
        "a plan for a Linear": ({"0": dist.ColWiseParallel(), "1": dist.RowWiseParallel()}, False),
        "ColWiseParallel for another layer": ({"2": dist.ColWiseParallel()}, True),
        "RowWiseParallel for another layer": ({"2": dist.RowWiseParallel()}, True),
    }
    for situation, (plan, should_warn) in plans.items():
        network = nn.Sequential(*_chain(2), nn.ReLU())
        warned = warns(dist.parallelize, network, config={"mp_config": {"parallelize_plan": plan}})
        yield f"{situation} warns if it should", warned, should_warn


@contract(on=["tp2"])
def test_refused_plans(bench):
    """parallelize refuses stages that would be empty, and weights that a plan cannot split."""
    mesh_of(pp=2, dp=1, mp=1)

    def staged(spec):
        return lambda: dist.parallelize(_chain(2), config={"pp_config": {"split_spec": spec}})

    def planned(plan):
        network = nn.Sequential(nn.Conv2D(2, 2, 1))
        return lambda: dist.parallelize(network, config={"mp_config": {"parallelize_plan": plan}})

    yield from refusals(
        {
            "a split after the last layer": staged({"1": dist.SplitPoint.END}),
            "a split at an unknown layer": staged({"2": dist.SplitPoint.END}),
            "fewer layers than stages": staged(["0"]),
            "a filter split by columns": planned({"0": dist.ColWiseParallel()}),
            "a filter split by rows": planned({"0": dist.RowWiseParallel()}),
        }
    )


@contract(on=["tp2"])
def test_unsplit_widths(bench):
    """ConvParallel splits the width only where each rank can compute its own columns."""
    mesh = mesh_of(dp=1, mp=2)
    situations = [
        (8, {"kernel_size": (3, 2), "stride": (1, 2), "padding": (1, 0), "dilation": (2, 1)}, True),
        (2, {"kernel_size": (9, 5), "stride": (2, 1), "padding": (0, 2)}, True),
        (7, {"kernel_size": 3, "padding": 1}, False),
        (8, {"kernel_size": 3, "stride": 3}, False),
        (8, {"kernel_size": 3}, False),
        (2, {"kernel_size": 7, "padding": 3}, False),
    ]
    for form in ("NCHW", "NHWC"):
        for width, options, can_split in situations:
            layer = nn.Conv2D(1, 1, data_format=form, **options)
            layer.forward = lambda x: x
            plan = {"mp_config": {"parallelize_plan": {"0": dist.ConvParallel()}}}
            network, _ = dist.parallelize(nn.Sequential(layer), config=plan)
            x = numbers(0, *(width if axis == "W" else 3 for axis in form))
            output = network(split(x, mesh))
            wanted = [x, form.index("W") if can_split else None]
            yield (
                f"{form} of width {width} with {options}",
                [whole(output), split_dims(output)[1]],
                wanted,
            )
