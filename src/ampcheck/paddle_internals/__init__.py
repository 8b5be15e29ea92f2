"""Every private name of Paddle's that ampcheck uses outside `cpu_half`.

Each is looked up when it is needed, so a name that a new Paddle drops affects only its callers.
They get a `MissingName`, and can continue without that evidence.
"""

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from ampcheck.errors import MissingName

_ABSENT: Any = object()


@contextlib.contextmanager
def noting_missing(missing: dict[str, str], evidence: str) -> Iterator[None]:
    """Continue without `evidence` if a name that it needs is missing, and store the reason."""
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
    """Return the dense tensor that this rank holds, if any."""
    if tensor is None or not _private(tensor, "_is_initialized")():
        return None
    return _private(tensor, "_local_value")() if tensor.is_dist() else tensor


def gradient_of(parameter: Any) -> Any | None:
    """Return the gradient that the optimizer will read. It is empty on ranks outside its mesh."""
    if (sliced := getattr(parameter, "bw_storage", None)) is not None:  # fleet's stage 3
        return sliced
    main = getattr(parameter, "main_grad", None)
    return dense_gradient(_private(parameter, "_grad_ivar")() if main is None else main, parameter)


def dense_gradient(gradient: Any, parameter: Any) -> Any:
    """Expand a sparse embedding's gradient, which lists only the used rows, perhaps repeatedly."""
    if not isinstance(gradient, paddle.Tensor) or not gradient.is_selected_rows():
        return gradient
    if local_part(gradient) is None:
        return None
    rows = paddle.to_tensor(gradient.numpy()).astype("float64").numpy()
    whole = np.zeros(parameter.shape, np.float32)
    np.add.at(whole, gradient.rows(), rows)
    return paddle.to_tensor(whole).astype(gradient.dtype)


def buffer_table(layer: Any) -> dict[str, Any]:
    """Return the layer's own buffers by attribute. Writing here keeps a buffer persistable."""
    table: dict[str, Any] = _private(layer, "_buffers")
    return table


def operation(name: str) -> Any:
    """Return an op from Paddle's generated bindings."""
    return _private(paddle, f"_C_ops.{name}")


def operations() -> dict[str, Any]:
    """Return all of those ops by name."""
    return {name: operation(name) for name in _private(paddle, "_C_ops.__all__")}


def wrapped_operation(name: str, wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Wrap an op during the block. An op that this version lacks is skipped."""
    ops = _private(paddle, "_C_ops")
    return _wrapped(ops, name, wrapper) if hasattr(ops, name) else contextlib.nullcontext()


def reshape_locally(tensor: Any, shape: list[int], mesh: Any, placements: list[Any]) -> Any:
    """Reshape each rank's own part, as mixtures of experts do with their tokens."""
    return _private(_moe_utilities(), "_dist_reshape")(tensor, shape, mesh, placements)


def wrapped_expert_all_to_all(wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    return _wrapped(_private(_moe_utilities(), "_NdMeshAlltoAll"), "apply", wrapper)


def _moe_utilities() -> Any:
    return importlib.import_module("paddle.distributed.auto_parallel.moe_utils")


def size_of_dtype(dtype: Any) -> int:
    return int(_private(paddle, "base.core.size_of_dtype")(dtype))


def host_memory(statistic: str) -> Any:
    """Read or reset the bytes in tensors: "current_value", "peak_value" or "reset_peak_value"."""
    return _private(paddle, f"base.core.host_memory_stat_{statistic}")("Allocated", 0)


# AMP


def amp_state() -> tuple[str, str]:
    """Return the innermost auto_cast's level and dtype: "O0" and "float32" when it is off."""
    state = _private(paddle, "base.core._get_amp_attrs")()
    return _private(state, "_amp_level").name, _private(state, "_amp_dtype")


def amp_suspended() -> contextlib.AbstractContextManager[None]:
    """Turn AMP off. `auto_cast(enable=False)` would also change the state that the scaler reads."""
    state = _private(paddle, "base.core._get_amp_attrs")()
    return _wrapped(state, "_amp_level", lambda level: type(level).O0)


def white_list() -> set[str]:
    """Return the ops that the innermost auto_cast runs in half precision."""
    return set(_private(paddle, "base.core._get_amp_op_list")()[0])


def black_list() -> set[str]:
    return set(_private(paddle, "base.core._get_amp_op_list")()[1])


def _auto_cast_module() -> Any:
    return importlib.import_module("paddle.amp.auto_cast")  # a function of that name hides it


def uses_master_gradients() -> bool:
    return bool(_private(_auto_cast_module(), "amp_global_state")().use_master_grad)


def has_master_gradient(parameter: Any) -> bool:
    """Return whether the parameter is set up to get a master gradient."""
    promised = _private(_private(_auto_cast_module(), "amp_global_state")(), "model_parameters")
    return hasattr(parameter, "main_grad") or any(other is parameter for other in promised)


def wrap_auto_cast(wrapper: Wrapper) -> None:
    """Wrap auto_cast under every name by which it has been imported."""
    _wrap(_auto_cast_module(), "amp_guard", wrapper)
    paddle.amp.amp_guard = _auto_cast_module().amp_guard


def wrap_decorate(wrapper: Wrapper) -> None:
    _wrap(_auto_cast_module(), "amp_decorate", wrapper)
    paddle.amp.amp_decorate = _auto_cast_module().amp_decorate


def _scaler_stages(scaler: Any, optimizer: Any) -> set[str]:
    """Return the scaler's states for that optimizer, or for all optimizers if it is None."""
    states = _private(scaler, "_optimizer_states") if scaler.is_enable() else {}
    own = (state for key, state in states.items() if optimizer is None or key == id(optimizer))
    return {state["state"].name for state in own}


def has_unscaled(scaler: Any, optimizer: Any = None) -> bool:
    return "UNSCALED" in _scaler_stages(scaler, optimizer)


def awaits_update(scaler: Any, optimizer: Any) -> bool:
    return "STEPPED" in _scaler_stages(scaler, optimizer)


def scale_of(scaler: Any) -> Any:
    """Return the scale tensor. The scaler's `state_dict` would gather it, which communicates."""
    return _private(scaler, "_scale")


def setting(owner: Any, name: str) -> Any:
    """Return the value that an optimizer, scaler or regularizer stored for its argument `name`."""
    return _private(owner, f"_{name}")


# Optimizers. Their `state_dict` is avoided: it is under test, and a sharded one takes a step.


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
    groups = list(kept or _private(optimizer, "_param_groups") or ())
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
    by_kind: dict[str, dict[str, Any]] = _private(optimizer, "_accumulators")
    return by_kind


def create_accumulators(optimizer: Any, parameters: list[Any]) -> None:
    block = _private(paddle, "base.framework.default_main_program")().global_block()
    _private(optimizer, "_create_accumulators")(block, parameters)


def sharding_stage(optimizer: Any) -> int:
    """Return the stage that `dist.shard_optimizer` was given, or 0."""
    function = getattr(optimizer, "_shard_fn", None)
    stages = {stage: getattr(paddle.distributed, f"ShardingStage{stage}") for stage in (1, 2, 3)}
    return next((stage for stage, kind in stages.items() if isinstance(function, kind)), 0)


def enable_tensor_fusion(optimizer: Any) -> None:
    _private(optimizer, "_enable_tensor_fusion")()


def enable_sharding_overlap(optimizer: Any, network: Any) -> None:
    _private(optimizer, "_enable_sharding_overlap")(network)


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
            if not _private(optimizer, "_get_auxiliary_var")("found_inf"):
                for pair in pairs["params"] if isinstance(pairs, dict) else pairs:
                    callback(*pair)
            return update(block, pairs, **options)

        return report_and_update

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

_STATIC_PARTS = ("model", "loss", "optimizer")


def training_programs(model: Any) -> list[Any]:
    """Return the programs that a `dist.to_static` model runs for one step."""
    plan = _private(model, "_engine._job_plan")
    jobs = [plan.ir_program(job) for job in plan.job_types()] if plan else []
    return jobs or [_private(model, "_engine").main_program]


def is_training(model: Any) -> bool:
    return bool(_private(model, "_mode") == "train")


def is_predicting(model: Any) -> bool:
    return bool(_private(model, "_mode") == "predict")


def set_mode(model: Any, mode: str) -> None:
    """Switch to "train", "eval" or "predict" without compiling a program."""
    model._mode, network = mode, static_parts(model)[0]
    network.train() if mode == "train" else network.eval()


def static_parts(model: Any) -> tuple[Any, Any, Any]:
    """Return the network, the loss and the optimizer that `dist.to_static` was given."""
    network, loss, optimizer = (_private(model, f"_engine._{part}") for part in _STATIC_PARTS)
    return network, loss, optimizer


def static_input_count(model: Any) -> int:
    return len(_private(model, "_engine._inputs_spec"))


def static_options(model: Any) -> list[str]:
    """Return the options that are on, and that split a step or merge its tensors."""
    strategy = _private(model, "_engine._strategy")
    options = {
        "a pipeline schedule": strategy.pipeline.enable,
        "gradient merge": strategy.gradient_merge.enable,
        "tensor fusion": strategy.sharding.enable_tensor_fusion,
        "fused passes": strategy.fused_passes.fused_passes_list,
        "the old IR": not _private(model, "_in_pir_mode"),
    }
    return [name for name, is_on in options.items() if is_on]


def amp_strategy(model: Any) -> Any:
    return _private(model, "_engine._strategy").amp


def job_types(model: Any) -> list[str]:
    plan = _private(model, "_engine._job_plan")
    return list(plan.job_types()) if plan else []


def add_fused_pass(model: Any, name: str) -> None:
    """Enable a fused pass. `dist.Strategy` has switches for only two of them."""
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
    """Wrap the pass that removes the placements from a program's values."""
    return _wrapped(_private(paddle, "base.libpaddle.pir"), "apply_dist2dense_pass", wrapper)


# Processes

_GLOBAL_SWITCHES = {
    "paddle.distributed.auto_parallel.auto_dp_utils": "_enable_auto_dp_mode",
    "paddle.distributed.auto_parallel.fully_shard_fusion": "_g_fsdp_context",
}


@contextlib.contextmanager
def restoring_globals() -> Iterator[None]:
    """Undo master_grad, enable_auto_dp, fully_shard and eval(), which outlast their model."""
    state = vars(_private(importlib.import_module("paddle.amp.auto_cast"), "amp_global_state")())
    before = {name: copy.copy(value) for name, value in state.items()}
    with contextlib.ExitStack() as stack:
        for module, name in _GLOBAL_SWITCHES.items():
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


def forget_parallel_environment() -> None:
    """Make Paddle read the rank and the world size again, which it otherwise caches."""
    paddle.distributed.parallel._global_parallel_env = None


# Ops


@contextlib.contextmanager
def counting_kernels() -> Iterator[set[str]]:
    """Yield a set that, after the block, holds every op whose kernel ran."""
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
    """Translate a Paddle 2 op name, such as "matmul_v2", which lists and statistics still use."""
    name = str(_private(paddle, "base.core._get_phi_kernel_name")(op))
    return op if name == "deprecated" else name
