"""Sees the dtype of each matmul and convolution at the op itself.

A layer's output does not show it: an fp32 bias that a separate op adds promotes the result.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import paddle

from ampcheck import paddle_internals

_ALWAYS_HALF = ("matmul", "linear_v2", "conv2d")
_HALF_ON_REQUEST = (
    *("conv3d", "conv2d_transpose", "conv3d_transpose", "bmm", "einsum", "fused_gemm_epilogue"),
    *("depthwise_conv2d", "depthwise_conv2d_bias", "depthwise_conv3d_bias"),
)

See = Callable[[Any, bool], None]
"""Takes a product, and whether AMP promises to compute it in half precision."""


_watchers: list[See] = []
_wrappers = contextlib.ExitStack()


@contextlib.contextmanager
def watching_products(see: See) -> Iterator[None]:
    """Watches may overlap, and end in any order."""
    if not _watchers:
        _wrappers.enter_context(_wrapped_products())
    _watchers.append(see)
    try:
        yield
    finally:
        _watchers.remove(see)
        if not _watchers:
            _wrappers.close()


@contextlib.contextmanager
def _wrapped_products() -> Iterator[None]:
    count = 0

    def watch(name: str, op: Any) -> Any:
        def watched(*arguments: Any, **options: Any) -> Any:
            nonlocal count
            result = op(*arguments, **options)
            count += 1
            for see in _watchers:
                see(result[0] if isinstance(result, tuple) else result, _is_promised(name))
            return result

        return watched

    def watch_linear(linear: Any) -> Any:
        """Its matmul and its add are both called from C++, so a tiny matmul stands in."""

        def watched(x: Any, weight: Any, bias: Any) -> Any:
            before, result = count, linear(x, weight, bias)
            if count == before and paddle.in_dynamic_mode():
                tiny = (paddle.ones([1, 1], operand.dtype) for operand in (x, weight))
                paddle_internals.operation("matmul")(*tiny)
            return result

        return watched

    with contextlib.ExitStack() as stack:
        for name in (*_ALWAYS_HALF, *_HALF_ON_REQUEST):
            wrapper = functools.partial(watch, name)
            stack.enter_context(paddle_internals.wrapped_operation(name, wrapper))
        stack.enter_context(paddle_internals.wrapped_operation("linear", watch_linear))
        # It is bound to the op when Paddle is imported.
        stack.enter_context(mock.patch.object(paddle, "matmul", watch("matmul", paddle.matmul)))
        yield


def _is_promised(op: str) -> bool:
    if op in _ALWAYS_HALF:
        return True
    return paddle_internals.amp_state()[0] == "O2" or op in paddle_internals.white_list()
