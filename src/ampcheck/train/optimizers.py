"""Creates a run's optimizer and scaler: the suite's own, or those that the model defines."""

from collections.abc import Callable

import paddle
from paddle import nn

from ampcheck.cases import recipe as constants
from ampcheck.cases.recipe import Recipe
from ampcheck.errors import UsageError
from ampcheck.models.api import Model
from ampcheck.paddle_internals.lookup import setting
from ampcheck.paddle_internals.optimizers import inner_optimizer
from ampcheck.paddle_types import Layer, Optimizer, Scaler, Scheduler
from ampcheck.record.trace import Setup

SHARDABLE = (paddle.optimizer.AdamW, paddle.optimizer.SGD)
"""The only optimizers that dist.shard_optimizer accepts."""


def new_optimizer(
    model: Model, recipe: Recipe, network: Layer, setup: Setup, is_decayed: Callable[[str], bool]
) -> Optimizer:
    if model.optimizer and recipe.optimizer != "sgd":
        optimizer = model.optimizer(network)
        _require(isinstance(optimizer, paddle.optimizer.Optimizer), model, "optimizer", optimizer)
        return optimizer
    rate = paddle.optimizer.lr.InverseTimeDecay(setup.learning_rate, constants.LR_DECAY)
    clip = nn.ClipGradByGlobalNorm(setup.clip_norm) if setup.clip_norm else None
    parameters = network.parameters()
    if recipe.groups:
        vectors = {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0}
        vectors["learning_rate"] = constants.VECTOR_GROUP_LR_FACTOR
        parameters = [{"params": [p for p in parameters if p.ndim >= 2]}, vectors]
    if recipe.optimizer == "sgd":
        return paddle.optimizer.SGD(rate, parameters, grad_clip=clip)
    return paddle.optimizer.AdamW(
        rate,
        constants.BETA1,
        constants.BETA2,
        recipe.epsilon,
        parameters,
        constants.WEIGHT_DECAY,
        apply_decay_param_fun=None if recipe.groups else is_decayed,
        grad_clip=clip,
    )


def schedule_of(optimizer: Optimizer) -> Scheduler | None:
    """Return the scheduler to step after each batch, if there is one."""
    rate = setting(inner_optimizer(optimizer), "learning_rate")
    # ReduceOnPlateau is stepped with a validation result, which a run has only at its end.
    is_plateau = isinstance(rate, paddle.optimizer.lr.ReduceOnPlateau)
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) and not is_plateau else None


def new_scaler(model: Model, recipe: Recipe, is_needed: bool) -> Scaler:
    if model.scaler and is_needed:
        scaler = model.scaler()
        _require(isinstance(scaler, paddle.amp.GradScaler), model, "scaler", scaler)
        return scaler
    return paddle.amp.GradScaler(
        enable=is_needed,
        init_loss_scaling=recipe.initial_scale,
        incr_ratio=constants.GROW_BY,
        decr_ratio=constants.BACK_OFF_BY,
        incr_every_n_steps=constants.GROW_AFTER,
        decr_every_n_nan_or_inf=constants.BACK_OFF_AFTER,
    )


def _require(is_right: bool, model: Model, field: str, made: object) -> None:
    if not is_right:
        raise UsageError(
            f"{model.name}'s {field} function returned a {type(made).__name__}. Return one of "
            f"Paddle's {field}s alone, neither sharded nor decorated: the case does that."
        )
