"""Measures the largest magnitude in each layer's fp16 output, products, powers and sums."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import numpy as np
import paddle

from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Layer, Nested
from ampcheck.record.op_watcher import watching_enlarging_ops
from ampcheck.record.products import watching_products

_MAGNITUDE_BITS = 0x7FFF


@contextlib.contextmanager
def watching_peaks(
    layers: Mapping[str, Layer], step: int, peaks: dict[str, tuple[float, int]]
) -> Iterator[None]:
    """Watch one step, and raise each layer's entry in `peaks`."""
    running: list[str] = []
    latest = None

    def measure(result: Nested) -> None:
        nonlocal latest
        is_half = isinstance(result, paddle.Tensor) and result.dtype == paddle.float16
        # A container returns the very tensor that its last layer made.
        is_new = running and is_half and result is not latest
        if is_new and (part := local_part(result)) is not None:
            # Magnitudes sort like their bits, which NumPy compares many times faster than fp16.
            bits = (part.numpy().view(np.uint16) & _MAGNITUDE_BITS).max(initial=0)
            peak, latest = float(np.uint16(bits).view(np.float16)), result
            if peak > peaks.get(running[-1], (0.0, 0))[0]:
                peaks[running[-1]] = peak, step

    def enter(name: str, _layer: Layer, _inputs: Nested) -> None:
        running.append(name)

    def leave(_layer: Layer, _inputs: Nested, output: Nested) -> None:
        measure(output[0] if isinstance(output, tuple | list) and output else output)
        running.pop()

    with contextlib.ExitStack() as stack:
        if not has_compiled_layer(layers):
            stack.enter_context(watching_products(lambda product: measure(product.result)))
            stack.enter_context(watching_enlarging_ops(measure))
            for name, layer in layers.items():
                stack.callback(
                    layer.register_forward_pre_hook(functools.partial(enter, name)).remove
                )
                stack.callback(layer.register_forward_post_hook(leave).remove)
        yield


def has_compiled_layer(layers: Mapping[str, Layer]) -> bool:
    """Whether a layer is under paddle.jit.to_static, whose graph a read of values would split."""
    return any(type(layer.forward).__module__.startswith("paddle.jit") for layer in layers.values())
