"""Reads and wraps optimizers.

Their `state_dict` is avoided: it is under test, and a sharded one takes a step.
"""

from collections.abc import Callable

import paddle

from ampcheck.paddle_internals.lookup import private, wrap
from ampcheck.paddle_internals.tensors import dense_gradient
from ampcheck.paddle_types import Function, Layer, Optimizer, PaddleObject, Tensor


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that updates, without any sharding or other wrappers."""
    inner = getattr(optimizer, "_inner_opt", None) or getattr(optimizer, "_optim", optimizer)
    return optimizer if inner is optimizer else inner_optimizer(inner)


def name_in_optimizer(parameter: Tensor) -> str:
    """Fleet's stage 3 gives the optimizer a slice in place of a large parameter."""
    return "slice@" * hasattr(parameter, "fw_storage") + str(parameter.name)


def parameter_groups(optimizer: Optimizer) -> list[dict[str, PaddleObject]]:
    """Return each group's "params" and options. A plain list of parameters is one group."""
    kept = getattr(optimizer, "ampcheck_groups", None)
    groups = list(kept or private(optimizer, "_param_groups") or ())
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups}]


def keep_parameter_groups(optimizer: Optimizer) -> None:
    """Call it before fleet's sharding or `dist.to_static` takes the parameters away."""
    inner = inner_optimizer(optimizer)
    inner.ampcheck_groups = [dict(group) for group in parameter_groups(inner)]


def master_weights(optimizer: Optimizer) -> dict[str, Tensor]:
    """Return the master weights by their parameter's `name`."""
    masters: dict[str, Tensor] | None = getattr(optimizer, "_master_weights", None)
    return optimizer.state_dict().get("master_weights", {}) if masters is None else masters


def accumulators(optimizer: Optimizer) -> dict[str, dict[str, Tensor]]:
    """Return the state by kind, such as "moment1", then by master weight's or parameter's name."""
    by_kind: dict[str, dict[str, Tensor]] = private(optimizer, "_accumulators")
    return by_kind


def create_accumulators(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    block = private(paddle, "base.framework.default_main_program")().global_block()
    private(optimizer, "_create_accumulators")(block, parameters)


def sharding_stage(optimizer: Optimizer) -> int:
    """Return the stage that `dist.shard_optimizer` was given, or 0."""
    function = getattr(optimizer, "_shard_fn", None)
    stages = {stage: getattr(paddle.distributed, f"ShardingStage{stage}") for stage in (1, 2, 3)}
    return next((stage for stage, kind in stages.items() if isinstance(function, kind)), 0)


def enable_tensor_fusion(optimizer: Optimizer) -> None:
    private(optimizer, "_enable_tensor_fusion")()


def enable_sharding_overlap(optimizer: Optimizer, network: Layer) -> None:
    private(optimizer, "_enable_sharding_overlap")(network)


def before_each_update(optimizer: Optimizer, callback: Callable[[Tensor, Tensor], None]) -> None:
    """Call `callback(parameter, gradient)` just before each parameter's update kernel."""

    def single(update: Function) -> Function:
        def report_and_update(block: PaddleObject, pair: PaddleObject) -> PaddleObject:
            parameter, gradient = pair["params"] if isinstance(pair, dict) else pair
            callback(parameter, dense_gradient(gradient, parameter))
            return update(block, pair)

        return report_and_update

    def many(update: Function) -> Function:
        def report_and_update(
            block: PaddleObject, pairs: PaddleObject, **options: PaddleObject
        ) -> PaddleObject:
            if not private(optimizer, "_get_auxiliary_var")("found_inf"):
                for pair in pairs["params"] if isinstance(pairs, dict) else pairs:
                    callback(*pair)
            return update(block, pairs, **options)

        return report_and_update

    if getattr(optimizer, "_use_multi_tensor", False):
        wrap(optimizer, "_append_optimize_multi_tensor_op", many)
    wrap(optimizer, "_append_optimize_op", single)
