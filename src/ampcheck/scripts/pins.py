"""Saves every layer's output under AMP, and makes an fp32 rerun's layers return those values.

With its outputs pinned, no ReLU can flip and no error can grow from layer to layer. So the
gradients of a deep network can be compared far more tightly.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck import thresholds
from ampcheck.paddle_internals.tensors import local_part, values_of
from ampcheck.paddle_types import Layer, Nested, Tensor
from ampcheck.record.recorder import is_float
from ampcheck.scripts.fingerprints import replicated
from ampcheck.scripts.orders import ScriptOrders, outputs_file
from ampcheck.scripts.weight_store import read_arrays, write_array

_CHEAP_BYTES = 64 << 20


class Pins:
    """Each method wraps one step."""

    def __init__(self, orders: ScriptOrders) -> None:
        self._orders, self._written = orders, 0.0

    @contextlib.contextmanager
    def saving_early(
        self, training: int, stepped: list[bool], steps_left: int, layers: Mapping[str, Layer]
    ) -> Iterator[None]:
        """Save outputs in the first run, if that is cheap or they are likely to be needed.

        That spares a rerun. `stepped` tells which earlier steps updated the weights.
        """
        step, limit = len(stepped), self._orders.disk_bytes // 4
        if stepped[-1:] == [False] and (unused := self._file(training, step - 1)).exists():
            self._written -= unused.stat().st_size
            unused.unlink()
        if not any("BatchNorm" in type(layer).__name__ for layer in layers.values()):
            limit = min(limit, _CHEAP_BYTES)
        is_early = sum(stepped) < thresholds.PINNED_DRAWS
        is_late = steps_left <= thresholds.PINNED_LAST_STEPS
        if self._written > limit or not (is_early or is_late):
            yield
            return
        with self.saving(training, step, layers, limit):
            yield
        if self._written > limit:
            self._file(training, step).unlink()

    @contextlib.contextmanager
    def saving(
        self, training: int, step: int, layers: Mapping[str, Layer], limit: int
    ) -> Iterator[None]:
        """Outputs are left out once `limit` bytes have been written in all."""
        with self._file(training, step).open("wb") as file:

            def save(key: str, output: Tensor) -> Tensor:
                if file.closed:  # a copy of the layer has kept this hook
                    return output
                if output.is_dist() and not self._orders.is_rerun:
                    self._written = math.inf  # the first run does not communicate to join it
                elif (whole := local_part(replicated(output))) is not None:
                    self._written += (values := values_of(whole)).nbytes
                    if self._written <= limit:
                        write_array(file, key, values)
                return output

            with _on_each_output(layers, save):
                yield

    @contextlib.contextmanager
    def pinning(self, training: int, step: int, layers: Mapping[str, Layer]) -> Iterator[None]:
        """Each output takes the saved values, and keeps its own gradient."""
        saved = dict(read_arrays(self._file(training, step)))

        def pin(key: str, output: Tensor) -> Tensor:
            values = saved.pop(key, None)
            # A mask may hold infinities, which the difference below would turn into NaN.
            if values is None or list(values.shape) != output.shape or np.isinf(values).any():
                return output
            return paddle.to_tensor(values).astype(output.dtype) + (output - output.detach())

        with _on_each_output(layers, pin):
            yield

    def _file(self, training: int, step: int) -> Path:
        return outputs_file(self._orders, training, step, dist.get_rank())


@contextlib.contextmanager
def _on_each_output(
    layers: Mapping[str, Layer], replace: Callable[[str, Tensor], Tensor]
) -> Iterator[None]:
    """`replace` gets a layer's first output, with a key that tells the layer's calls apart."""
    calls: collections.Counter[str] = collections.Counter()

    def hook(name: str, layer: Layer, inputs: Nested, output: Nested) -> Nested:
        if type(output) is tuple and output:
            return hook(name, layer, inputs, output[0]), *output[1:]
        if not is_float(output) or type(layer) is paddle.nn.Sequential:  # its last layer's output
            return output
        calls[name] += 1
        return replace(f"{name}#{calls[name]}", output)

    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.callback(layer.register_forward_post_hook(partial(hook, name)).remove)
        yield
