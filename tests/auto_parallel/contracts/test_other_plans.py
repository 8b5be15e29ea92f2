"""dist.parallelize's pipeline and data-parallel settings."""

import paddle
import paddle.distributed as dist
from helpers import (
    filled,
    mesh_of,
    numbers,
    split,
    split_dims,
    whole,
)
from paddle import nn
from paddle.distributed.auto_parallel.intermediate.parallelize import (
    parallelize_model,
    parallelize_optimizer,
)

from ampcheck.contracts.bench import contract
from ampcheck.contracts.rank import contained
from ampcheck.paddle_internals.tensors import local_part

_X = numbers(20, 2, 6, 4)
"""Batch, sequence and features, of three sizes so that no two can be swapped unseen."""


def _chain(count=3):
    return filled(nn.Sequential(*((name, nn.Linear(4, 4)) for name in "abc"[:count])))


class _Block(nn.Linear):
    def __init__(self, form):
        super().__init__(4, 4, bias_attr=False)
        self.form = form

    def forward(self, given, shift):
        x, other = given.values() if isinstance(given, dict) else given
        outputs = [super().forward(x) + shift, other - x]
        return dict(enumerate(outputs)) if self.form is dict else self.form(outputs)


class _Stack(nn.Layer):
    """`shift` stands for rotary tables or a mask, which every stage reads."""

    def __init__(self, form):
        super().__init__()
        self.shift = nn.Identity()
        self.blocks = nn.LayerList(_Block(form) for _ in range(3))

    def forward(self, x):
        shift, state = self.shift(paddle.full([4], 0.5)), (x, 2 * x)
        for index, block in enumerate(self.blocks):
            state = block(state, shift) if index % 2 else block(state, shift=shift)
        return state[0] + state[1]


def _staged(form, spec, stages):
    mesh, plain = mesh_of(pp=2, dp=1, mp=1), filled(_Stack(form))
    config = {"pp_config": {"split_spec": spec, "global_spec": "shift"}}
    network, _ = dist.parallelize(filled(_Stack(form)), None, mesh, config)
    seen = [parameter.process_mesh.process_ids for parameter in network.parameters()]
    yield f"split_spec={spec} puts each block on its stage", seen, [[stage] for stage in stages]
    outputs = network(split(_X, mesh[0])), plain(split(_X, None))
    for output in outputs:
        output.sum().backward()
    if dist.get_rank() == 1:
        yield f"a {form.__name__} and a global layer's output cross stages", *outputs
    for parameter, other in zip(network.parameters(), plain.parameters(), strict=True):
        if local_part(parameter) is not None:
            yield f"gradients cross stages in a {form.__name__}", parameter.grad, other.grad


@contract(on=["tp2"])
def test_pipeline_plans(bench):
    """Tuples, lists, dicts and a global layer's output cross stages."""
    situations = (
        (tuple, "blocks", [0, 0, 1]),
        (list, {"blocks.0": dist.SplitPoint.END}, [0, 1, 1]),
        (dict, ["blocks"], [0, 0, 1]),
    )
    for situation in situations:
        yield from contained(f"split_spec={situation[1]}", _staged, *situation)


@contract(on=["tp2"])
def test_pipeline_names(bench):
    """A stage ends after the named layer, whatever the next is called."""
    network = nn.Sequential(
        ("block", nn.Linear(2, 2)), ("block2", nn.Linear(2, 2)), ("z", nn.Linear(2, 2))
    )
    config = {"pp_config": {"split_spec": {"block": dist.SplitPoint.END}}}
    dist.parallelize(network, None, mesh_of(pp=2, dp=1, mp=1), config)
    seen = [layer.weight.process_mesh.process_ids for layer in network.children()]
    yield "a stage ends after the named layer, whatever the next is called", seen, [[0], [1], [1]]


def _in_two_calls(bench, level):
    mesh, config = mesh_of(dp=bench.case.ranks), {"dp_config": {"sharding_level": level}}
    networks, optimizers = [parallelize_model(_chain(2), mesh, config), _chain(2)], []
    for network, where in zip(networks, (mesh, None), strict=True):
        optimizer = paddle.optimizer.AdamW(0.25, epsilon=1.0, parameters=network.parameters())
        optimizers.append(parallelize_optimizer(optimizer, mesh, config) if where else optimizer)
        network(split(numbers(20, 4, 4), where, 0)).sum().backward()
        optimizers[-1].step()
    actual, wanted = (
        [whole(parameter) for parameter in network.parameters()] for network in networks
    )
    yield f"level {level} trains as one rank does", actual, wanted
    moment = next(
        tensor for name, tensor in optimizers[0].state_dict().items() if "moment1" in name
    )
    seen = [split_dims(moment)[0], split_dims(networks[0].a.weight)[0]]
    yield (
        f"level {level} splits what it should",
        seen,
        [0 if level else None, 0 if level == 3 else None],
    )


@contract(on=["dp2"])
def test_separate_calls(bench):
    """parallelize_model and parallelize_optimizer obey each sharding level.

    PaddleNLP parallelizes the model first, and the optimizer once it has made one.
    """
    for level in range(4):
        yield from contained(f"level {level}", _in_two_calls, bench, level)


@contract(on=["dp2"])
def test_planned_groups(bench):
    """parallelize keeps an optimizer's groups."""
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
