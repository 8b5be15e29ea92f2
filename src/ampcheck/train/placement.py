"""Puts a network on its meshes, through each of Paddle's three APIs for that."""

import functools
import re

import paddle
import paddle.distributed as dist

from ampcheck.cases.axes import CP, DP, TP
from ampcheck.models.api import matches
from ampcheck.paddle_internals.tensors import buffer_table
from ampcheck.paddle_types import (
    Function,
    Layer,
    Mesh,
    Nested,
    Optimizer,
    PaddleObject,
    Placement,
    Tensor,
)
from ampcheck.train import context
from ampcheck.train.partition import Partition


def place_by_hand(partition: Partition) -> None:
    """Place with shard_tensor and reshard, or with shard_layer for replicated parameters."""
    placed: dict[str, Tensor] = {}
    for name, layer in partition.layers.items():
        mesh = partition.mesh(name)
        originals = dict(layer.named_parameters(include_sublayers=False))
        if partition.case.has("shardlayer") and not layer.sublayers():
            shard = functools.partial(_shard_parameters, partition, name, placed, replicas=False)
            dist.shard_layer(layer, mesh, shard)
        else:
            _shard_parameters(partition, name, placed, "", layer, mesh)
            shard_buffers(layer, mesh)
        placed |= {original.name: getattr(layer, key) for key, original in originals.items()}
        _reshard_tied_parameters(layer, mesh)
    _reshard_activations(partition)
    for name, step in context.plans(partition).items():
        step.apply(partition.layers[name], partition.mesh(name), [])
    context.restore_order(partition)


def _shard_parameters(
    partition: Partition,
    name: str,
    placed: dict[str, Tensor],
    _: str,
    layer: Layer,
    mesh: Mesh,
    replicas: bool = True,
) -> None:
    for attribute, parameter in list(layer.named_parameters(include_sublayers=False)):
        if parameter.name in placed:
            setattr(layer, attribute, placed[parameter.name])
        elif replicas or partition.tp_dim(name, attribute) is not None:
            placements = partition.placements(name, attribute)
            setattr(layer, attribute, dist.shard_tensor(parameter, mesh, placements))


def shard_buffers(layer: Layer, mesh: Mesh) -> None:
    buffers = buffer_table(layer)
    for attribute, buffer in list(buffers.items()):
        if buffer is not None and not buffer.is_dist():
            buffers[attribute] = dist.shard_tensor(buffer, mesh, [dist.Replicate()] * mesh.ndim)


def _reshard_tied_parameters(layer: Layer, mesh: Mesh) -> None:
    """For each forward pass, reshard parameters that another stage owns onto this mesh."""
    own = layer.named_parameters(include_sublayers=False)
    foreign = [name for name, p in own if p.process_mesh.process_ids != mesh.process_ids]
    if not foreign:
        return
    placements = {name: getattr(layer, name).placements for name in foreign}

    def reshard(layer: Layer, _: Layer) -> None:
        parameters = dict(layer.named_parameters(include_sublayers=False))
        for name in foreign:
            layer.__dict__[name] = dist.reshard(parameters[name], mesh, placements[name])

    def restore(layer: Layer, *_: PaddleObject) -> None:
        for name in foreign:
            del layer.__dict__[name]

    layer.register_forward_pre_hook(reshard)
    layer.register_forward_post_hook(restore)


def _reshard_activations(partition: Partition) -> None:
    case, plan = partition.case, partition.plan
    whole = partition.by_axis({DP: 0, CP: 1})
    between = partition.by_axis({DP: 0, TP: 1}) if case.sp else whole
    previous_chunk = 0
    is_staged = case.schedule and not case.has("static")  # PipelineStage does the sending
    for name, layer in partition.layers.items():
        mesh = partition.mesh(name)
        if name in partition.blocks:
            crosses = partition.chunks[name] != previous_chunk and not is_staged
            previous_chunk = partition.chunks[name]
            if case.sp or crosses:
                layer.register_forward_pre_hook(_input_hook(mesh, between), with_kwargs=True)
        if case.sp and matches(name, plan.columns):
            layer.register_forward_pre_hook(_input_hook(mesh, whole), with_kwargs=True)
        if case.tp > 1 and matches(name, plan.rows):
            layer.register_forward_post_hook(_output_hook(mesh, between))


def _input_hook(mesh: Mesh, placements: list[Placement]) -> Function:
    def move(value: Nested) -> Nested:
        is_elsewhere = isinstance(value, paddle.Tensor) and value.process_mesh not in (None, mesh)
        return dist.reshard(value, mesh, value.placements) if is_elsewhere else value

    def hook(_: Layer, inputs: tuple[Nested, ...], keywords: dict[str, PaddleObject]) -> Nested:
        moved = (dist.reshard(inputs[0], mesh, placements), *map(move, inputs[1:]))
        return moved, {key: move(value) for key, value in keywords.items()}

    return hook


def _output_hook(mesh: Mesh, placements: list[Placement]) -> Function:
    return lambda _layer, _inputs, output: dist.reshard(output, mesh, placements)


def parallelize(
    partition: Partition, network: Layer, optimizer: Optimizer
) -> tuple[Layer, Optimizer]:
    """Place with dist.parallelize, which shards the optimizer too."""
    case, plan = partition.case, partition.plan
    config: dict[str, object] = {"dp_config": {"sharding_level": case.zero}}
    if case.tp > 1:
        steps: dict[str, list[PaddleObject]] = {name: [] for name in partition.layers}
        for name, layer_steps in steps.items():
            layer_steps += [dist.ColWiseParallel()] * matches(name, plan.columns)
            layer_steps += [dist.RowWiseParallel()] * matches(name, plan.rows)
        by_layer = {
            re.escape(name): layer_steps for name, layer_steps in steps.items() if layer_steps
        }
        config["mp_config"] = {"parallelize_plan": by_layer}
    if splitting := context.plans(partition):
        config["cp_config"] = {"parallelize_plan": splitting}
    context.restore_order(partition)
    if case.pp > 1:
        last_blocks = {partition.chunks[name]: name for name in partition.blocks}
        cuts = list(last_blocks.values())[:-1]
        config["pp_config"] = {"split_spec": dict.fromkeys(cuts, dist.SplitPoint.END)}
    network, optimizer = dist.parallelize(network, optimizer, dist.auto_parallel.get_mesh(), config)
    for name, layer in partition.layers.items():
        shard_buffers(layer, partition.mesh(name))
    return network, optimizer
