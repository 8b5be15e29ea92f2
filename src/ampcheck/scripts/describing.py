"""Reads a training's layout, precision and traits, by which known bugs are recognised."""

from collections.abc import Mapping
from dataclasses import replace

import paddle.distributed as dist

from ampcheck.cases.description import ScriptRun
from ampcheck.cases.features import Word
from ampcheck.paddle_internals import fleet
from ampcheck.paddle_internals.amp import has_master_gradient
from ampcheck.paddle_internals.optimizers import parameter_groups, sharding_stage
from ampcheck.paddle_types import Optimizer, Tensor
from ampcheck.record.hyperparameters import Amp
from ampcheck.record.recorder import dtype_name, layout_of
from ampcheck.scripts.networks import Networks


def described(run: ScriptRun, networks: Networks, optimizer: Optimizer, amp: Amp) -> ScriptRun:
    """Return `run` with what the weights and the optimizer show now."""
    trained, mesh = networks.trained.values(), networks.mesh
    halves = sorted({dtype_name(weight) for weight in trained} & {"fp16", "bf16"})
    run = with_layout(run, networks.trained, optimizer)
    if mesh:
        zero = mesh.sharding.stage if mesh.sharding else 0
        dp, tp = mesh.size("dp", "sharding"), mesh.size("mp")
        run = replace(run, dp=dp, tp=tp, pp=mesh.stages, zero=zero)
    return replace(
        run,
        dtype=amp.dtype if amp.level or not halves else halves[0],
        level="O2" if halves else amp.level and "O1",
        mastergrad=bool(halves) and any(map(has_master_gradient, trained)),
    )


def with_layout(run: ScriptRun, weights: Mapping[str, Tensor], optimizer: Optimizer) -> ScriptRun:
    """Return `run` with the layout that auto-parallel's weights show."""
    layouts = [layout_of(weight) for weight in weights.values() if weight.is_dist()]
    zero = sharding_stage(optimizer)
    sizes = [axis.size for layout in layouts for axis in layout.axes if axis.placement != "R"]
    tp = 1 if zero == 3 else max(sizes, default=1)
    pp = len({layout.ranks for layout in layouts}) or 1
    dp = max(dist.get_world_size() // tp // pp, 1) if layouts else 1
    return replace(run, dp=dp, tp=tp, pp=pp, zero=zero)


def initial_run(networks: Networks, optimizer: Optimizer) -> ScriptRun:
    """Return a run with the features and traits that show before the first step."""
    mesh, layers = networks.mesh, networks.layers.values()
    sharding = mesh.sharding if mesh else None
    uses: dict[Word, object] = {
        "groups": len(parameter_groups(optimizer)) > 1,
        "fleet": mesh,
        "splitparam": sharding and sharding.stage == 1 and sharding.is_flat,
        "tied": mesh and any(any(fleet.shared_weights(layer)) for layer in layers),
    }
    features = frozenset(word for word, is_used in uses.items() if is_used)
    return ScriptRun(features=features)
