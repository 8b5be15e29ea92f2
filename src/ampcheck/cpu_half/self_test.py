"""A few tiny ops that verify that the library has taken effect. None starts a thread.

They bypass Paddle's Python layer, so that a bug there fails a case and not the setup.
"""

from collections.abc import Callable

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core

from ampcheck.cpu_half import degradation, native
from ampcheck.paddle_types import DType, Tensor


def run() -> None:
    for claim, holds in CLAIMS.items():
        try:
            problem = "" if holds() else "a wrong result"
        except Exception as error:
            problem = f"{type(error).__name__}: {error}".splitlines()[0]
        if problem:
            raise native.unsupported_paddle(f"the test that {claim} gave {problem}")


def _tensor(value: float, dtype: DType) -> Tensor:
    return _C_ops.cast(paddle.Tensor(np.array([value], "float32"), core.CPUPlace()), dtype)


def _casts_round() -> bool:
    """Test rounding below fp16's normal range, which the wheel's own cast gets wrong."""
    values = np.ldexp(np.float32(1.25), np.arange(-140, 15)).astype("float32")
    halves = _C_ops.cast(paddle.Tensor(values, core.CPUPlace()), paddle.float16)
    return bool(np.array_equal(halves.numpy(), values.astype("float16")))


def _kernels_round() -> bool:
    total = _C_ops.add(_tensor(2048, paddle.float16), _tensor(3, paddle.float16))
    return bool(total.dtype == paddle.float16 and total.numpy()[0] == 2052)


def _dense_tensors_are_cast() -> bool:
    with degradation.needed_for(degradation.AUTO_CAST):
        x, state = _tensor(1, paddle.float32), core._get_amp_attrs()
        before = state._amp_level, state._amp_dtype
        state._amp_level, state._amp_dtype = core.AmpLevel.O2, "float16"
        try:
            return bool(_C_ops.relu(x).dtype == paddle.float16)
        finally:
            state._amp_level, state._amp_dtype = before
    return True  # auto_cast has been disabled, and raises when used


CLAIMS: dict[str, Callable[[], bool]] = {
    "casts round to nearest": _casts_round,
    "half kernels round their results": _kernels_round,
    "auto_cast casts a dense tensor": _dense_tensors_are_cast,
}
