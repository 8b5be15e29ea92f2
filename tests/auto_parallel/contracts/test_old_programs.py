"""Optimizers and clips in the old static graph, which FLAGS_enable_pir_api=0 selects."""

import functools

import numpy as np
import paddle
import paddle.distributed as dist
from adamw_formula import GRADIENTS, adamw
from helpers import filled, mesh_of, numbers, refusal
from paddle import nn, static
from paddle.optimizer import SGD, Adam, AdamW, lr
from programs import Weight, loss_of, new_program, run, stepped, values_of

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract
from ampcheck.record.halves import rounded

_NORM = float(np.linalg.norm(GRADIENT))
_stepped = functools.partial(stepped, is_old=True)


@contract(on=["fp16-O1"])
def test_old_optimizers(bench):
    """The old graph's optimizers obey their arguments and each parameter's attributes."""
    attributes, sizes = [{"name": "decayed"}, {"trainable": False}, {"learning_rate": 0.5}], [1] * 3
    options = {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.125, "amsgrad": True}
    decays = {"weight_decay": 0.5, "apply_decay_param_fun": "decayed".__eq__}
    seen = _stepped(lambda: AdamW(0.25, **options, **decays), attributes, sizes, GRADIENTS)
    wanted = [
        adamw(0.25, weight_decay=0.5, **options),
        WEIGHT,
        adamw(0.125, weight_decay=0, **options),
    ]
    yield "AdamW trains an old program", seen, wanted
    seen = _stepped(
        lambda: Adam(0.25, use_multi_tensor=True), [{}, {"trainable": False}, {}], sizes, GRADIENTS
    )
    wanted = adamw(0.25, weight_decay=0)
    yield "Adam with use_multi_tensor trains an old program", seen, [wanted, WEIGHT, wanted]
    attributes[2] = {"regularizer": paddle.regularizer.L2Decay(0.25)}
    seen = _stepped(lambda: SGD(0.5, weight_decay=0.5), attributes, sizes)
    wanted = [0.75 * WEIGHT - GRADIENT / 2, WEIGHT, 0.875 * WEIGHT - GRADIENT / 2]
    yield "SGD decays by the parameter's regularizer, or else its own", seen, wanted
    with new_program(is_old=True):
        layers, scheduler = [Weight(), Weight()], lr.ExponentialDecay(0.5, 0.5)
        SGD(scheduler).minimize(loss_of(layers, (1, 1)), no_grad_set={layers[1].weight.name})
        run([GRADIENT] * 2, scheduler)
        seen = values_of(layers)
    yield "minimize obeys no_grad_set and the schedule", seen, [WEIGHT - 0.75 * GRADIENT, WEIGHT]


@contract(on=["single"])
def test_old_master_weights(bench):
    """In the old graph, multi_precision adds up steps that are too small for half precision."""
    rate, gradients = 2.0**-10 if bench.case.dtype == "bf16" else 2.0**-13, [np.sign(WEIGHT)] * 32
    for kind in (SGD, AdamW):
        make = functools.partial(kind, rate, weight_decay=0.0, multi_precision=True)
        seen = _stepped(make, [{"dtype": bench.half}], [1], gradients)
        wanted = rounded(WEIGHT - rate * sum(gradients), bench.case.dtype)
        yield f"{kind.__name__} keeps a master weight in an old program", seen, [wanted]


def _clipped(clip):
    """Return the clipped GRADIENT times 3, 100 and 4. The middle one has need_clip=False."""
    attributes = [{}, {"need_clip": False}, {}]
    trained = _stepped(lambda: SGD(1.0, grad_clip=clip), attributes, (3, 100, 4))
    return [WEIGHT - weight for weight in trained]


@contract(on=["fp16-O1"])
def test_old_clips(bench):
    """The old graph's clips bound each value or each norm, apart from need_clip=False."""
    wanted = [np.clip(3 * GRADIENT, -2, 7), 100 * GRADIENT, np.clip(4 * GRADIENT, -2, 7)]
    yield "ClipGradByValue bounds each value", _clipped(nn.ClipGradByValue(7, -2)), wanted
    wanted = [GRADIENT * size for size in (3, 100, 3.5)]
    yield "ClipGradByNorm bounds each norm", _clipped(nn.ClipGradByNorm(3.5 * _NORM)), wanted
    clip = nn.ClipGradByGlobalNorm(1.0)
    seen = _stepped(lambda: SGD(1.0, grad_clip=clip), [{"need_clip": False}], [1])
    yield "a clip with nothing to clip changes nothing", seen, [WEIGHT - GRADIENT]


@contract(on=["fp16-O1"])
def test_old_global_norm(bench):
    """The old graph's global norm is brought within the limit, apart from need_clip=False."""
    seen = _clipped(nn.ClipGradByGlobalNorm(2.5 * _NORM))
    yield "the global norm is clipped", seen, [GRADIENT * size for size in (1.5, 100, 2)]


@contract(on=["fp16-O1"])
def test_attached_clips(bench):
    """In the old graph, a clip can be attached to parameters, or to an activation's gradient."""
    set_clip = nn.clip.set_gradient_clip
    situations = [
        (nn.ClipGradByValue(2, -0.5), None, GRADIENT.clip(-0.5, 2)),
        (nn.ClipGradByNorm(_NORM / 2), ["own"], GRADIENT / 2),
    ]
    for clip, names, wanted in situations:
        with new_program(is_old=True):
            loss = loss_of(layers := [Weight(name="own")])
            yield "a clip that is a number is refused", refusal(set_clip, 1.0), "refused"
            yield "a clip of an activation is refused", refusal(set_clip, clip, [loss]), "refused"
            set_clip(clip, names)
            SGD(1.0).minimize(loss)
            run([GRADIENT])
            seen = values_of(layers)
        yield f"set_gradient_clip attaches a {type(clip).__name__}", seen, [WEIGHT - wanted]
    for limits, wanted in (((0.5,), GRADIENT.clip(-0.5, 0.5)), ((2, -0.5), GRADIENT.clip(-0.5, 2))):
        with new_program(is_old=True):
            activation = 2 * (layer := Weight()).weight
            activation.error_clip = nn.clip.ErrorClipByValue(*limits)
            SGD(1.0).minimize(4 * paddle.mean(activation * static.data("gradient", [4])))
            run([GRADIENT])
            seen = values_of([layer])
        yield f"ErrorClipByValue{limits} bounds a gradient", seen, [WEIGHT - 2 * wanted]


@contract(on=["dp2"], since="3.3.0")
def test_old_sharding(bench):
    """For the old graph, to_static turns a sharding stage into the Strategy's options.

    full_graph is off, so that no program is built.
    """
    mesh = mesh_of(dp=2)
    for stage in (1, 2, 3):
        layer = dist.shard_layer(filled(nn.Linear(4, 4, bias_attr=False)), mesh)
        sharding = getattr(dist, f"ShardingStage{stage}")("dp", mesh)
        optimizer = dist.shard_optimizer(SGD(parameters=layer.parameters()), sharding)
        strategy = dist.Strategy({"full_graph": False})
        with paddle.pir_utils.DygraphOldIrGuard():
            dist.to_static(layer, optimizer=optimizer, strategy=strategy)
        seen = [strategy.sharding.enable, strategy.sharding.stage, strategy.sharding.degree]
        yield f"stage {stage} becomes the Strategy's sharding", seen, [True, stage, 2]
        yield f"stage {stage} leaves a whole weight to split", layer.weight, numbers(0, 4, 4)
