"""Reads and wraps the state of auto_cast, decorate and the loss scaler."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace

import paddle

from ampcheck.paddle_internals.lookup import Wrapper, private, wrap, wrapped
from ampcheck.paddle_types import Optimizer, Scaler, Tensor


def amp_state() -> tuple[str, str]:
    """Return the innermost auto_cast's level and dtype: "O0" and "float32" when it is off."""
    state = private(paddle, "base.core._get_amp_attrs")()
    return private(state, "_amp_level").name, private(state, "_amp_dtype")


def amp_suspended() -> contextlib.AbstractContextManager[None]:
    """Turn AMP off. `auto_cast(enable=False)` would also change the state that the scaler reads."""
    state = private(paddle, "base.core._get_amp_attrs")()
    return wrapped(state, "_amp_level", lambda level: type(level).O0)


def white_list() -> set[str]:
    """Return the ops that the innermost auto_cast runs in half precision."""
    return set(private(paddle, "base.core._get_amp_op_list")()[0])


def black_list() -> set[str]:
    return set(private(paddle, "base.core._get_amp_op_list")()[1])


def _auto_cast_module() -> ModuleType:
    return importlib.import_module("paddle.amp.auto_cast")  # a function of that name hides it


def uses_master_gradients() -> bool:
    return bool(private(_auto_cast_module(), "amp_global_state")().use_master_grad)


def has_master_gradient(parameter: Tensor) -> bool:
    """Return whether the parameter is set up to get a master gradient."""
    promised = private(private(_auto_cast_module(), "amp_global_state")(), "model_parameters")
    return hasattr(parameter, "main_grad") or any(other is parameter for other in promised)


def wrap_auto_cast(wrapper: Wrapper) -> None:
    """Wrap auto_cast under every name by which it has been imported."""
    wrap(_auto_cast_module(), "amp_guard", wrapper)
    paddle.amp.amp_guard = _auto_cast_module().amp_guard


def wrap_decorate(wrapper: Wrapper) -> None:
    wrap(_auto_cast_module(), "amp_decorate", wrapper)
    paddle.amp.amp_decorate = _auto_cast_module().amp_decorate


class _TracerOn:
    """A proxy of Paddle's tracer that reports another kind of device."""

    def __init__(self, tracer: object, kind: str) -> None:
        kinds = ("gpu", "xpu", "custom")
        place = SimpleNamespace(**{f"is_{k}_place": lambda k=k: k == kind for k in kinds})
        vars(self).update(_tracer=tracer, _expected_place=place)

    def __getattr__(self, name: str) -> object:
        return getattr(self._tracer, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._tracer, name, value)


@contextlib.contextmanager
def reporting_device(kind: str) -> Iterator[None]:
    """Make auto_cast, decorate and the scaler take the device for a "cpu" or a "gpu"."""

    def wrapper(tracer: Callable[[], object]) -> Callable[[], object]:
        return lambda: _TracerOn(tracer(), kind)

    with (
        wrapped(_auto_cast_module(), "_dygraph_tracer", wrapper),
        wrapped(private(paddle, "amp.grad_scaler"), "_dygraph_tracer", wrapper),
    ):
        yield


def _scaler_stages(scaler: Scaler, optimizer: Optimizer) -> set[str]:
    """Return the scaler's states for that optimizer, or for all optimizers if it is None."""
    states = private(scaler, "_optimizer_states") if scaler.is_enable() else {}
    own = (state for key, state in states.items() if optimizer is None or key == id(optimizer))
    return {state["state"].name for state in own}


def has_unscaled(scaler: Scaler, optimizer: Optimizer = None) -> bool:
    return "UNSCALED" in _scaler_stages(scaler, optimizer)


def awaits_update(scaler: Scaler, optimizer: Optimizer) -> bool:
    return "STEPPED" in _scaler_stages(scaler, optimizer)


def scale_of(scaler: Scaler) -> Tensor:
    """Return the scale tensor. The scaler's `state_dict` would gather it, which communicates."""
    return private(scaler, "_scale")
