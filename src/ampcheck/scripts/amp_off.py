"""Turns a script into its own fp32 reference."""

import functools
import inspect
from collections.abc import Callable

import paddle

from ampcheck.paddle_internals.amp import wrap_auto_cast, wrap_decorate
from ampcheck.paddle_types import Function, Layer
from ampcheck.record.recorder import dtype_name


def force_amp_off() -> None:
    """Disable auto_cast and decorate. Scalers stay on at a scale of 1, as scripts read them."""

    def undecorated(original: Function) -> Function:
        @functools.wraps(original)
        def decorate(models: object, optimizers: object = None, *_: object, **__: object) -> object:
            return models if optimizers is None else (models, optimizers)

        return decorate

    wrap_auto_cast(_with_arguments(enable=False))
    wrap_decorate(undecorated)
    constant = _with_arguments(init_loss_scaling=1.0, incr_every_n_steps=2**31 - 1)
    paddle.amp.AmpScaler.__init__ = constant(paddle.amp.AmpScaler.__init__)
    set_default_dtype = paddle.set_default_dtype
    paddle.set_default_dtype = lambda dtype: set_default_dtype(
        "float32" if "float16" in str(dtype) else dtype
    )


def cast_to_fp32(roots: list[Layer]) -> None:
    """Undo a cast to half precision that the script made by hand."""
    for root in roots:
        if any(dtype_name(parameter) in ("fp16", "bf16") for parameter in root.parameters()):
            root.to(dtype="float32")


def _with_arguments(**forced: object) -> Callable[[Function], Function]:
    def wrapper(function: Function) -> Function:
        @functools.wraps(function)
        def call(*arguments: object, **options: object) -> object:
            given = inspect.signature(function).bind(*arguments, **options).arguments
            return function(**{**given, **forced})

        return call

    return wrapper
