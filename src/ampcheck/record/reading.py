"""Reads hyperparameters and state from live optimizers and scalers."""

import itertools
from collections.abc import Mapping, Sequence

import paddle
from paddle import nn
from paddle.regularizer import L1Decay, L2Decay

from ampcheck.paddle_internals import fleet
from ampcheck.paddle_internals.amp import scale_of
from ampcheck.paddle_internals.lookup import setting
from ampcheck.paddle_internals.optimizers import (
    accumulators,
    inner_optimizer,
    master_weights,
    name_in_optimizer,
    parameter_groups,
)
from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Optimizer, PaddleObject, Scaler, Tensor
from ampcheck.record.hyperparameters import Clip, ScalerSettings, UpdateRule

_ADAM = ("beta1", "beta2", "epsilon")
_SETTINGS = {
    "adamw": (*_ADAM, "amsgrad"),
    "adam": (*_ADAM, "amsgrad", "lazy_mode"),
    "lamb": _ADAM,
    "adamax": _ADAM,
    "adagrad": ("epsilon",),
    "adadelta": ("rho", "epsilon"),
    "rmsprop": ("rho", "epsilon", "momentum", "centered"),
    "momentum": ("momentum", "use_nesterov", "rescale_grad"),
}


def update_rules(
    optimizers: Sequence[Optimizer], parameters: Mapping[str, Tensor]
) -> dict[str, UpdateRule]:
    """Return the update rule of each of the `parameters` that an optimizer holds."""
    names = {parameter.name: name for name, parameter in parameters.items()}
    rules, numbers = {}, itertools.count()
    for index, optimizer in enumerate(map(inner_optimizer, optimizers)):
        for group, number in zip(parameter_groups(optimizer), numbers, strict=False):
            for parameter in group["params"]:
                if parameter.name in names:
                    rule = rules[names[parameter.name]] = _rule(optimizer, group, parameter)
                    rule.optimizer = index
                    if getattr(parameter, "need_clip", True):
                        rule.clip = _clip(_option(optimizer, group, "grad_clip"), number)
    return rules


def state_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """Return the parameter's "master" weight and its accumulators, by kind, where they exist."""
    name = name_in_optimizer(parameter)
    master = master_weights(optimizer).get(name)
    owner = name if master is None else master.name
    by_kind = accumulators(optimizer).items()
    state = {"master": master} | {kind: by_name.get(owner) for kind, by_name in by_kind}
    return {kind: tensor for kind, tensor in state.items() if tensor is not None}


def scaler_settings(scaler: Scaler) -> ScalerSettings | None:
    if scaler is None or not scaler.is_enable():
        return None
    return ScalerSettings(
        current_scale(scaler),
        bool(scaler.is_use_dynamic_loss_scaling()),
        scaler.get_incr_every_n_steps(),
        scaler.get_incr_ratio(),
        scaler.get_decr_every_n_nan_or_inf(),
        scaler.get_decr_ratio(),
        setting(scaler, "incr_count"),
        setting(scaler, "decr_count"),
    )


def current_scale(scaler: Scaler) -> float:
    """Return the loss scale, or 1 without an enabled scaler."""
    if scaler is None or not scaler.is_enable():
        return 1.0
    scale: Tensor = local_part(scale_of(scaler))
    return float(scale.numpy().item())


def _option(optimizer: Optimizer, group: dict[str, PaddleObject], name: str) -> PaddleObject:
    return group[name] if name in group else setting(optimizer, name)


def _rule(optimizer: Optimizer, group: dict[str, PaddleObject], parameter: Tensor) -> UpdateRule:
    kind = _kind(optimizer)
    settings = {name: float(_option(optimizer, group, name)) for name in _SETTINGS.get(kind, ())}
    own_factor = (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0)
    factor = float(group.get("learning_rate", own_factor))
    rule = UpdateRule(kind, settings=settings, lr_factor=factor)
    regularizer = getattr(parameter, "regularizer", None) or optimizer.regularization
    if kind == "adamw":
        if ratio := setting(optimizer, "lr_ratio"):
            rule.lr_factor *= float(ratio(parameter))
        decays = setting(optimizer, "apply_decay_param_fun")
        if decays is None or decays(parameter.name):
            rule.weight_decay = float(_option(optimizer, group, "weight_decay"))
    elif kind == "lamb":
        settings["always_adapt"] = float(optimizer.always_adapt)
        excludes = _option(optimizer, group, "exclude_from_weight_decay_fn")
        if excludes is None or not excludes(parameter):
            rule.weight_decay = float(_option(optimizer, group, "lamb_weight_decay"))
    elif kind == "adagrad":
        settings["initial_accumulator_value"] = float(optimizer.initial_accumulator_value)
    elif kind == "momentum":
        own = getattr(parameter, "regularizer", None)
        settings["l2"] = 0.0 if own else float(_option(optimizer, group, "regularization_coeff"))
        if isinstance(own, L2Decay):
            settings["l2"], regularizer = float(setting(own, "coeff")), None
    if isinstance(regularizer, L1Decay):
        rule.l1 = float(setting(regularizer, "coeff"))
    elif isinstance(regularizer, L2Decay):
        rule.l2 = float(setting(regularizer, "coeff"))
    return rule


def _kind(optimizer: Optimizer) -> str:
    """Name the optimizer. A subclass may update differently, so it does not get Paddle's name."""
    kind = type(optimizer)
    is_paddles = getattr(paddle.optimizer, kind.__name__, None) is kind
    return (kind.__name__ if is_paddles else f"{kind.__module__}.{kind.__name__}").lower()


def _clip(clip: PaddleObject, group: int) -> Clip | None:
    if clip is None:
        return None
    clip, epsilon = fleet.plain_clip(clip)
    if type(clip) is nn.ClipGradByGlobalNorm:
        return Clip("global_norm", clip.clip_norm, group=group, epsilon=epsilon)
    if type(clip) is nn.ClipGradByNorm:
        return Clip("norm", clip.clip_norm, group=group)
    if type(clip) is nn.ClipGradByValue:
        return Clip("value", clip.max, clip.min, group)
    return Clip(type(clip).__name__, group=group)
