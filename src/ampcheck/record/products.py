"""Reports the result of each matmul and convolution op, so that its dtype can be recorded.

A layer's output does not show that dtype, because adding an fp32 bias promotes the result.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import paddle

from ampcheck.paddle_internals.amp import amp_state, black_list, white_list
from ampcheck.paddle_internals.ops import operation, wrapped_operation
from ampcheck.paddle_types import PaddleObject, Tensor
from ampcheck.record.recorder import dtype_name, is_float

_ALWAYS_HALF = ("matmul", "linear_v2", "conv2d")
_HALF_ON_REQUEST = (
    *("conv3d", "conv2d_transpose", "conv3d_transpose", "bmm", "einsum", "fused_gemm_epilogue"),
    *("depthwise_conv2d", "depthwise_conv2d_bias", "depthwise_conv3d_bias"),
)


class Product(NamedTuple):
    op: str
    result: Tensor
    is_promised: bool
    """Whether AMP promises to compute it in half precision."""
    work: int
    """The number of multiplications."""


OnProduct = Callable[[Product], None]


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
    count = linear_work = 0

    def watch(name: str, op: PaddleObject) -> PaddleObject:
        def watched(*arguments: PaddleObject, **options: PaddleObject) -> PaddleObject:
            nonlocal count
            before, result = count, op(*arguments, **options)
            if count != before:  # paddle.matmul has called the op, which is watched too
                return result
            count += 1
            operands = paddle.utils.flatten([*arguments, *options.values()])
            output = result[0] if isinstance(result, tuple) else result
            work = linear_work or _work(name, operands, output)
            for on_product in _watchers:
                on_product(Product(name, output, _is_promised(name, operands), work))
            return result

        return watched

    def watch_linear(linear: PaddleObject) -> PaddleObject:
        """Run a tiny matmul to learn the dtype, since `linear` calls its own from C++."""

        def watched(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            nonlocal linear_work
            before, result = count, linear(x, weight, bias)
            if count == before and paddle.in_dynamic_mode():
                tiny = (paddle.ones([1, 1], operand.dtype) for operand in (x, weight))
                linear_work = math.prod(result.shape) * x.shape[-1]
                operation("matmul")(*tiny)
                linear_work = 0
            return result

        return watched

    with contextlib.ExitStack() as stack:
        for name in (*_ALWAYS_HALF, *_HALF_ON_REQUEST):
            wrapper = functools.partial(watch, name)
            stack.enter_context(wrapped_operation(name, wrapper))
        stack.enter_context(wrapped_operation("linear", watch_linear))
        # paddle.matmul is bound to the op when Paddle is imported.
        stack.enter_context(mock.patch.object(paddle, "matmul", watch("matmul", paddle.matmul)))
        yield


def _work(op: str, operands: list[PaddleObject], output: Tensor) -> int:
    shapes = [operand.shape for operand in operands if is_float(operand)]
    if len(shapes) < 2:
        return 0
    if op == "einsum":
        terms = operands[-1].partition("->")[0].split(",")
        labelled = (
            zip(term, shape, strict=False) for term, shape in zip(terms, shapes, strict=False)
        )
        return int(math.prod(dict(pair for pairs in labelled for pair in pairs).values()))
    if "conv" in op:
        positions = shapes[0] if op.endswith("transpose") else output.shape
        return int(math.prod(positions) * math.prod(shapes[1][1:]))
    # The dim that is summed over is the first operand's last, unless that operand is transposed.
    is_transposed = min(map(len, shapes[:2])) > 1 and shapes[0][-2] != output.shape[-2]
    return int(math.prod(output.shape) * shapes[0][-2 if is_transposed else -1])


def _is_promised(op: str, operands: list[PaddleObject]) -> bool:
    """Return whether AMP must run the op in half precision.

    At O2, an op on neither list runs in half only if none of its operands is fp32.
    """
    if op in _ALWAYS_HALF or op in white_list():
        return True
    is_promoted = any(is_float(x) and dtype_name(x) == "fp32" for x in operands)
    is_o2 = amp_state()[0] == "O2"
    return is_o2 and not is_promoted and op not in black_list()
