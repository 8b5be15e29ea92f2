"""Every private name of Paddle's that the rooms above `cpu_half` use.

Each is looked up when it is needed, so a name that a new Paddle drops costs only its callers.
They get a `MissingName`, and can go on without that evidence.
"""

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from ampcheck.errors import SetupError

_ABSENT: Any = object()


class MissingName(SetupError):
    """SHIM"""


@contextlib.contextmanager
def noting_missing(missing: dict[str, str], evidence: str) -> Iterator[None]:
    """Go on without `evidence` if a name that it needs has gone, and keep the reason."""
    try:
        yield
    except MissingName as error:
        missing[evidence] = str(error)


def _private(owner: Any, path: str) -> Any:
    for name in path.split("."):
        if (found := getattr(owner, name, _ABSENT)) is _ABSENT:
            where = getattr(owner, "__name__", type(owner).__name__)
            raise MissingName(
                f"ampcheck needs updating for Paddle {paddle.__version__}, "
                f"which no longer has {where}.{name}"
            )
        owner = found
    return owner


Wrapper = Callable[[Any], Any]
"""Takes a function, and returns its replacement."""


def _wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    setattr(owner, name, wrapper(_private(owner, name)))


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    original = _private(owner, name)
    setattr(owner, name, wrapper(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


# Tensors and layers


def local_part(tensor: Any) -> Any | None:
    """The dense tensor that this rank holds, if any."""
    if tensor is None or not _private(tensor, "_is_initialized")():
        return None
    return _private(tensor, "_local_value")() if tensor.is_dist() else tensor


def gradient_of(parameter: Any) -> Any | None:
    """The gradient that the optimizer will read. Off the parameter's mesh it holds no values."""
    main = getattr(parameter, "main_grad", None)
    return dense_gradient(_private(parameter, "_grad_ivar")() if main is None else main, parameter)


def dense_gradient(gradient: Any, parameter: Any) -> Any:
    """A sparse embedding's gradient lists only the rows that were used, some of them often."""
    if not isinstance(gradient, paddle.Tensor) or not gradient.is_selected_rows():
        return gradient
    if local_part(gradient) is None:
        return None
    rows = paddle.to_tensor(gradient.numpy()).astype("float64").numpy()
    whole = np.zeros(parameter.shape, np.float32)
    np.add.at(whole, gradient.rows(), rows)
    return paddle.to_tensor(whole).astype(gradient.dtype)


def buffer_table(layer: Any) -> dict[str, Any]:
    """The layer's own buffers by attribute. Writing to it keeps a buffer's persistability."""
    table: dict[str, Any] = _private(layer, "_buffers")
    return table


def operation(name: str) -> Any:
    """An op as Paddle's generated bindings have it."""
    return _private(paddle, f"_C_ops.{name}")


def wrapped_operation(name: str, wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Ops come and go between versions, and one that is absent is never called."""
    ops = _private(paddle, "_C_ops")
    return _wrapped(ops, name, wrapper) if hasattr(ops, name) else contextlib.nullcontext()


def reshape_locally(tensor: Any, shape: list[int], mesh: Any, placements: list[Any]) -> Any:
    """Each rank reshapes its own part, as mixtures of experts do with their tokens."""
    return _private(_moe_utilities(), "_dist_reshape")(tensor, shape, mesh, placements)


def wrapped_expert_all_to_all(wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    return _wrapped(_private(_moe_utilities(), "_NdMeshAlltoAll"), "apply", wrapper)


def _moe_utilities() -> Any:
    return importlib.import_module("paddle.distributed.auto_parallel.moe_utils")


def host_memory(statistic: str) -> Any:
    """Of the bytes that tensors take: "current_value", "peak_value" or "reset_peak_value"."""
    return _private(paddle, f"base.core.host_memory_stat_{statistic}")("Allocated", 0)


# AMP


def amp_state() -> tuple[str, str]:
    """The level ("O0" when off) and the dtype ("float32" when off) of the innermost auto_cast."""
    state = _private(paddle, "base.core._get_amp_attrs")()
    return _private(state, "_amp_level").name, _private(state, "_amp_dtype")


def white_list() -> set[str]:
    """The ops that the innermost auto_cast runs in half precision."""
    return set(_private(paddle, "base.core._get_amp_op_list")()[0])


def black_list() -> set[str]:
    return set(_private(paddle, "base.core._get_amp_op_list")()[1])


def _auto_cast_module() -> Any:
    return importlib.import_module("paddle.amp.auto_cast")  # a function hides the module


def uses_master_gradients() -> bool:
    return bool(_private(_auto_cast_module(), "amp_global_state")().use_master_grad)


def has_master_gradient(parameter: Any) -> bool:
    """Whether it was promised one."""
    promised = _private(_private(_auto_cast_module(), "amp_global_state")(), "model_parameters")
    return hasattr(parameter, "main_grad") or any(other is parameter for other in promised)


def wrap_auto_cast(wrapper: Wrapper) -> None:
    """Under every name by which it has been imported."""
    _wrap(_auto_cast_module(), "amp_guard", wrapper)
    paddle.amp.amp_guard = _auto_cast_module().amp_guard


def wrap_decorate(wrapper: Wrapper) -> None:
    _wrap(_auto_cast_module(), "amp_decorate", wrapper)
    paddle.amp.amp_decorate = _auto_cast_module().amp_decorate


def _scaler_stages(scaler: Any, optimizer: Any) -> set[str]:
    """For that optimizer, or with None for all."""
    states = _private(scaler, "_optimizer_states") if scaler.is_enable() else {}
    own = (state for key, state in states.items() if optimizer is None or key == id(optimizer))
    return {state["state"].name for state in own}


def has_unscaled(scaler: Any, optimizer: Any = None) -> bool:
    return "UNSCALED" in _scaler_stages(scaler, optimizer)


def awaits_update(scaler: Any, optimizer: Any) -> bool:
    return "STEPPED" in _scaler_stages(scaler, optimizer)


def scale_of(scaler: Any) -> Any:
    """The tensor. The scaler's `state_dict` would gather it, which communicates."""
    return _private(scaler, "_scale")


def setting(owner: Any, name: str) -> Any:
    """What an optimizer, scaler or regularizer keeps of its constructor's argument `name`."""
    return _private(owner, f"_{name}")


# Optimizers. Their `state_dict` is under test itself, and a sharded one takes a step.


def inner_optimizer(optimizer: Any) -> Any:
    """The one that updates, inside whatever shards or wraps it."""
    while (inner := getattr(optimizer, "_inner_opt", None)) is not None:
        optimizer = inner
    return optimizer


def parameter_groups(optimizer: Any) -> list[dict[str, Any]]:
    """Each group's "params" and options. A plain list of parameters is one group."""
    groups = list(_private(optimizer, "_param_groups") or ())
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups}]


def master_weights(optimizer: Any) -> dict[str, Any]:
    """By the parameter's `name`."""
    masters: dict[str, Any] | None = getattr(optimizer, "_master_weights", None)
    return optimizer.state_dict().get("master_weights", {}) if masters is None else masters


def accumulators(optimizer: Any) -> dict[str, dict[str, Any]]:
    """By kind, such as "moment1", and then by the `name` of the master weight or parameter."""
    by_kind: dict[str, dict[str, Any]] = _private(optimizer, "_accumulators")
    return by_kind


def create_accumulators(optimizer: Any, parameters: list[Any]) -> None:
    block = _private(paddle, "base.framework.default_main_program")().global_block()
    _private(optimizer, "_create_accumulators")(block, parameters)


def sharding_stage(optimizer: Any) -> int:
    """0 unless `dist.shard_optimizer` was given a stage."""
    function = getattr(optimizer, "_shard_fn", None)
    stages = {stage: getattr(paddle.distributed, f"ShardingStage{stage}") for stage in (1, 2, 3)}
    return next((stage for stage, kind in stages.items() if isinstance(function, kind)), 0)


def enable_tensor_fusion(optimizer: Any) -> None:
    _private(optimizer, "_enable_tensor_fusion")()


def enable_sharding_overlap(optimizer: Any, network: Any) -> None:
    _private(optimizer, "_enable_sharding_overlap")(network)


def before_each_update(optimizer: Any, see: Callable[[Any, Any], None]) -> None:
    """Call `see(parameter, gradient)` when nothing is left but the update's own kernel."""

    def single(update: Any) -> Any:
        def see_and_update(block: Any, pair: Any) -> Any:
            parameter, gradient = pair["params"] if isinstance(pair, dict) else pair
            see(parameter, dense_gradient(gradient, parameter))
            return update(block, pair)

        return see_and_update

    def many(update: Any) -> Any:
        def see_and_update(block: Any, pairs: Any, **options: Any) -> Any:
            if not _private(optimizer, "_get_auxiliary_var")("found_inf"):
                for pair in pairs["params"] if isinstance(pairs, dict) else pairs:
                    see(*pair)
            return update(block, pairs, **options)

        return see_and_update

    if getattr(optimizer, "_use_multi_tensor", False):
        _wrap(optimizer, "_append_optimize_multi_tensor_op", many)
    _wrap(optimizer, "_append_optimize_op", single)


# Data loaders


def wrap_next_batch(wrapper: Wrapper) -> None:
    module = importlib.import_module("paddle.io.dataloader.dataloader_iter")
    for name in ("_DataLoaderIterSingleProcess", "_DataLoaderIterMultiProcess"):
        _wrap(_private(module, name), "__next__", wrapper)


def wrap_dataset_reads(wrapper: Wrapper) -> None:
    module = importlib.import_module("paddle.io.dataloader.fetcher")
    for name in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
        _wrap(_private(module, name), "fetch", wrapper)


# Static graphs


def training_programs(model: Any) -> list[Any]:
    """The programs that a `dist.to_static` model runs for one step."""
    plan = _private(model, "_engine._job_plan")
    jobs = [plan.ir_program(job) for job in plan.job_types()] if plan else []
    return jobs or [_private(model, "_engine").main_program]


def is_training(model: Any) -> bool:
    return bool(_private(model, "_mode") == "train")


def amp_strategy(model: Any) -> Any:
    return _private(model, "_engine._strategy").amp


def job_types(model: Any) -> list[str]:
    plan = _private(model, "_engine._job_plan")
    return list(plan.job_types()) if plan else []


def add_fused_pass(model: Any, name: str) -> None:
    """`dist.Strategy` has switches for two of the fused passes only."""
    passes = _private(model, "_engine._strategy.fused_passes")
    passes.fused_passes_list = [*passes.fused_passes_list, name]


def loss_name(model: Any) -> str:
    return str(_private(model, "_engine._loss_names")[0])


def fetch(model: Any, value: Any, name: str) -> None:
    """Have each step leave `value` in `model.outs[name]`."""
    _private(model, "_fetch_value")(value, name)


def local_shape(value: Any) -> list[int]:
    return list(_private(value, "_local_shape"))


def current_place() -> Any:
    return _private(paddle, "framework._current_expected_place_")()


def undefined_place() -> Any:
    return _private(paddle, "base.core.Place")()


def wrapped_dist_to_dense(wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    """The pass after which a program's values have no placements."""
    return _wrapped(_private(paddle, "base.libpaddle.pir"), "apply_dist2dense_pass", wrapper)


# Processes

_SWITCHES = {
    "paddle.distributed.auto_parallel.auto_dp_utils": "_enable_auto_dp_mode",
    "paddle.distributed.auto_parallel.fully_shard_fusion": "_g_fsdp_context",
}


@contextlib.contextmanager
def restoring_globals() -> Iterator[None]:
    """Undo master_grad, enable_auto_dp, fully_shard and eval(), which outlast their model."""
    state = vars(_private(importlib.import_module("paddle.amp.auto_cast"), "amp_global_state")())
    before = {name: copy.copy(value) for name, value in state.items()}
    with contextlib.ExitStack() as stack:
        for module, name in _SWITCHES.items():
            with contextlib.suppress(ImportError, MissingName):  # then nothing can turn it on
                stack.enter_context(_wrapped(importlib.import_module(module), name, lambda x: x))
        try:
            yield
        finally:
            paddle.disable_static()
            paddle.nn.Layer().train()
            paddle.set_grad_enabled(True)  # a backward pass that raises leaves it off
            # A hook that auto_cast has left for the next backward pass belongs to these models.
            (2 * paddle.to_tensor(1.0, stop_gradient=False)).backward()
            state.update(before)


def is_hybrid_parallel() -> bool:
    """Whether fleet has split the ranks in more ways than by data."""
    groups = getattr(paddle.distributed.fleet.fleet, "_hcg", None)
    world = paddle.distributed.get_world_size()
    return groups is not None and groups.get_data_parallel_world_size() < world


def forget_parallel_environment() -> None:
    """Paddle reads the rank and the world size once, and keeps them."""
    paddle.distributed.parallel._global_parallel_env = None


# Ops


@contextlib.contextmanager
def counting_kernels() -> Iterator[set[str]]:
    """Once the block ends, the set has every op whose kernel ran."""
    ran: set[str] = set()
    paddle.amp.debugging.enable_operator_stats_collection()
    try:
        yield ran
    finally:
        ran.update(_private(paddle, "base.core.get_low_precision_op_list")())
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})


def ops_with_spmd_rule() -> set[str]:
    core = _private(paddle, "base.core")
    names = {*_private(core, "_get_registered_phi_kernels")(), *dir(_private(paddle, "_C_ops"))}
    return set(filter(_private(core, "contains_spmd_rule"), names))


def ops_on_amp_lists() -> set[str]:
    tables = (paddle.amp.white_list(), paddle.amp.black_list())
    return {op for table in tables for levels in table.values() for op in levels["O1"]}


def kernel_name(op: str) -> str:
    """Lists and statistics still use the names of Paddle 2, such as "matmul_v2"."""
    name = str(_private(paddle, "base.core._get_phi_kernel_name")(op))
    return op if name == "deprecated" else name
