"""Reads and adjusts the result of `dist.to_static`."""

import contextlib

import paddle

from ampcheck.paddle_internals.lookup import Wrapper, private, wrapped
from ampcheck.paddle_types import DistModel, Layer, Optimizer, Place, Program, Strategy, Value

_STATIC_PARTS = ("model", "loss", "optimizer")


def training_programs(model: DistModel) -> list[Program]:
    """Return the programs that a `dist.to_static` model runs for one step."""
    plan = private(model, "_engine._job_plan")
    jobs = [plan.ir_program(job) for job in plan.job_types()] if plan else []
    return jobs or [private(model, "_engine").main_program]


def is_training(model: DistModel) -> bool:
    return bool(private(model, "_mode") == "train")


def is_predicting(model: DistModel) -> bool:
    return bool(private(model, "_mode") == "predict")


def set_mode(model: DistModel, mode: str) -> None:
    """Switch to "train", "eval" or "predict" without compiling a program."""
    model._mode, network = mode, static_parts(model)[0]
    network.train() if mode == "train" else network.eval()


def static_parts(model: DistModel) -> tuple[Layer, Layer, Optimizer]:
    """Return the network, the loss and the optimizer that `dist.to_static` was given."""
    network, loss, optimizer = (private(model, f"_engine._{part}") for part in _STATIC_PARTS)
    return network, loss, optimizer


def static_input_count(model: DistModel) -> int:
    return len(private(model, "_engine._inputs_spec"))


def static_options(model: DistModel) -> list[str]:
    """Return the options that are on, and that split a step or merge its tensors."""
    strategy = private(model, "_engine._strategy")
    options = {
        "a pipeline schedule": strategy.pipeline.enable,
        "gradient merge without avg": strategy.gradient_merge.enable
        and not strategy.gradient_merge.avg,
        "tensor fusion": strategy.sharding.enable_tensor_fusion,
        "fused passes": strategy.fused_passes.fused_passes_list,
        "the old IR": not private(model, "_in_pir_mode"),
    }
    return [name for name, is_on in options.items() if is_on]


def micro_batch_count(model: DistModel) -> int:
    """Return into how many parts the program splits each rank's rows."""
    return int(private(model, "_engine._acc_steps"))


def amp_strategy(model: DistModel) -> Strategy:
    return private(model, "_engine._strategy").amp


def job_types(model: DistModel) -> list[str]:
    plan = private(model, "_engine._job_plan")
    return list(plan.job_types()) if plan else []


def add_fused_pass(model: DistModel, name: str) -> None:
    """Enable a fused pass. `dist.Strategy` has switches for only two of them."""
    passes = private(model, "_engine._strategy.fused_passes")
    passes.fused_passes_list = [*passes.fused_passes_list, name]


def loss_name(model: DistModel) -> str:
    return str(private(model, "_engine._loss_names")[0])


def fetch_value(model: DistModel, value: Value, name: str) -> None:
    """Have each step leave `value` in `model.outs[name]`."""
    private(model, "_fetch_value")(value, name)


def local_shape(value: Value) -> list[int]:
    return list(private(value, "_local_shape"))


def current_place() -> Place:
    return private(paddle, "framework._current_expected_place_")()


def undefined_place() -> Place:
    return private(paddle, "base.core.Place")()


def wrapped_dist_to_dense(wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Wrap the pass that removes the placements from a program's values."""
    return wrapped(private(paddle, "base.libpaddle.pir"), "apply_dist2dense_pass", wrapper)
