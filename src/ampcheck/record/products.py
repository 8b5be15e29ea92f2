"""Reports the result of each matmul and convolution op, so that its dtype can be recorded.

A layer's output does not show that dtype, because adding an fp32 bias promotes the result.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import paddle

from ampcheck import paddle_internals
from ampcheck.record.recorder import dtype_name, is_float

_ALWAYS_HALF = ("matmul", "linear_v2", "conv2d")
_HALF_ON_REQUEST = (
    *("conv3d", "conv2d_transpose", "conv3d_transpose", "bmm", "einsum", "fused_gemm_epilogue"),
    *("depthwise_conv2d", "depthwise_conv2d_bias", "depthwise_conv3d_bias"),
)

OnProduct = Callable[[Any, bool], None]
"""Takes a product, and whether AMP promises to compute it in half precision."""


_watchers: list[OnProduct] = []
_wrappers = contextlib.ExitStack()


@contextlib.contextmanager
def watching_products(on_product: OnProduct) -> Iterator[None]:
    """Call `on_product` for each product. These blocks may overlap, and end in any order."""
    if not _watchers:
        _wrappers.enter_context(_wrapped_products())
    _watchers.append(on_product)
    try:
        yield
    finally:
        _watchers.remove(on_product)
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
            is_promised = _is_promised(name, paddle.utils.flatten(arguments))
            for on_product in _watchers:
                on_product(result[0] if isinstance(result, tuple) else result, is_promised)
            return result

        return watched

    def watch_linear(linear: Any) -> Any:
        """Run a tiny matmul to learn the dtype, since `linear` calls its own from C++."""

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
        # paddle.matmul is bound to the op when Paddle is imported.
        stack.enter_context(mock.patch.object(paddle, "matmul", watch("matmul", paddle.matmul)))
        yield


def _is_promised(op: str, operands: list[Any]) -> bool:
    """Return whether AMP must run the op in half precision.

    At O2, an op on neither list runs in half only if none of its operands is fp32.
    """
    if op in _ALWAYS_HALF or op in paddle_internals.white_list():
        return True
    is_promoted = any(is_float(x) and dtype_name(x) == "fp32" for x in operands)
    is_o2 = paddle_internals.amp_state()[0] == "O2"
    return is_o2 and not is_promoted and op not in paddle_internals.black_list()
