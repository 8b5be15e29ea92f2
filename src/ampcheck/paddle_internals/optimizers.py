"""Reads and wraps optimizers.

Their `state_dict` is avoided: it is under test, and a sharded one takes a step.
"""

from collections.abc import Callable
from typing import Any

import paddle

from ampcheck.paddle_internals.lookup import private, wrap
from ampcheck.paddle_internals.tensors import dense_gradient


def inner_optimizer(optimizer: Any) -> Any:
    """Return the optimizer that updates, without any sharding or other wrappers."""
    inner = getattr(optimizer, "_inner_opt", None) or getattr(optimizer, "_optim", optimizer)
    return optimizer if inner is optimizer else inner_optimizer(inner)


def name_in_optimizer(parameter: Any) -> str:
    """Fleet's stage 3 gives the optimizer a slice in place of a large parameter."""
    return "slice@" * hasattr(parameter, "fw_storage") + str(parameter.name)


def parameter_groups(optimizer: Any) -> list[dict[str, Any]]:
    """Return each group's "params" and options. A plain list of parameters is one group."""
    kept = getattr(optimizer, "ampcheck_groups", None)
    groups = list(kept or private(optimizer, "_param_groups") or ())
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups}]


def keep_parameter_groups(optimizer: Any) -> None:
    """Call it before fleet's sharding or `dist.to_static` takes the parameters away."""
    inner = inner_optimizer(optimizer)
    inner.ampcheck_groups = [dict(group) for group in parameter_groups(inner)]


def master_weights(optimizer: Any) -> dict[str, Any]:
    """Return the master weights by their parameter's `name`."""
    masters: dict[str, Any] | None = getattr(optimizer, "_master_weights", None)
    return optimizer.state_dict().get("master_weights", {}) if masters is None else masters


def accumulators(optimizer: Any) -> dict[str, dict[str, Any]]:
    """Return the state by kind, such as "moment1", then by master weight's or parameter's name."""
    by_kind: dict[str, dict[str, Any]] = private(optimizer, "_accumulators")
    return by_kind


def create_accumulators(optimizer: Any, parameters: list[Any]) -> None:
    block = private(paddle, "base.framework.default_main_program")().global_block()
    private(optimizer, "_create_accumulators")(block, parameters)


def sharding_stage(optimizer: Any) -> int:
    """Return the stage that `dist.shard_optimizer` was given, or 0."""
    function = getattr(optimizer, "_shard_fn", None)
    stages = {stage: getattr(paddle.distributed, f"ShardingStage{stage}") for stage in (1, 2, 3)}
    return next((stage for stage, kind in stages.items() if isinstance(function, kind)), 0)


def enable_tensor_fusion(optimizer: Any) -> None:
    private(optimizer, "_enable_tensor_fusion")()


def enable_sharding_overlap(optimizer: Any, network: Any) -> None:
    private(optimizer, "_enable_sharding_overlap")(network)


def before_each_update(optimizer: Any, callback: Callable[[Any, Any], None]) -> None:
    """Call `callback(parameter, gradient)` just before each parameter's update kernel."""

    def single(update: Any) -> Any:
        def report_and_update(block: Any, pair: Any) -> Any:
            parameter, gradient = pair["params"] if isinstance(pair, dict) else pair
            callback(parameter, dense_gradient(gradient, parameter))
            return update(block, pair)

        return report_and_update

    def many(update: Any) -> Any:
        def report_and_update(block: Any, pairs: Any, **options: Any) -> Any:
            if not private(optimizer, "_get_auxiliary_var")("found_inf"):
                for pair in pairs["params"] if isinstance(pairs, dict) else pairs:
                    callback(*pair)
            return update(block, pairs, **options)

        return report_and_update

    if getattr(optimizer, "_use_multi_tensor", False):
        wrap(optimizer, "_append_optimize_multi_tensor_op", many)
    wrap(optimizer, "_append_optimize_op", single)
