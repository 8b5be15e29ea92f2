"""Saves every layer's output under AMP, and makes an fp32 rerun's layers return those values.

With its outputs pinned, no ReLU can flip and no error can grow from layer to layer. So the
gradients of a deep network can be compared far more tightly.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.paddle_internals.tensors import local_part
from ampcheck.record.recorder import is_float
from ampcheck.scripts.fingerprints import replicated
from ampcheck.scripts.orders import ScriptOrders
from ampcheck.scripts.weight_store import read_arrays, write_array


class Pins:
    def __init__(self, orders: ScriptOrders) -> None:
        self._folder, self._bytes_left = Path(orders.scratch), orders.disk_bytes

    @contextlib.contextmanager
    def saving(self, training: int, step: int, layers: Mapping[str, Any]) -> Iterator[None]:
        """Wraps one step. Outputs that the disk cannot hold stay unpinned."""
        with self._file(training, step).open("wb") as file:

            def save(key: str, output: Any) -> Any:
                if (whole := local_part(replicated(output))) is not None:
                    self._bytes_left -= (values := whole.numpy()).nbytes
                    if self._bytes_left >= 0:
                        write_array(file, key, values)
                return output

            with _on_each_output(layers, save):
                yield

    @contextlib.contextmanager
    def pinning(self, training: int, step: int, layers: Mapping[str, Any]) -> Iterator[None]:
        """Wraps one step. Each output takes the saved values, and keeps its own gradient."""
        saved = dict(read_arrays(self._file(training, step)))

        def pin(key: str, output: Any) -> Any:
            values = saved.pop(key, None)
            # A mask may hold infinities, which the difference below would turn into NaN.
            if values is None or list(values.shape) != output.shape or np.isinf(values).any():
                return output
            return paddle.to_tensor(values).astype(output.dtype) + (output - output.detach())

        with _on_each_output(layers, pin):
            yield

    def _file(self, training: int, step: int) -> Path:
        return self._folder / f"outputs-{training}-{step}-rank{dist.get_rank()}"


@contextlib.contextmanager
def _on_each_output(
    layers: Mapping[str, Any], replace: Callable[[str, Any], Any]
) -> Iterator[None]:
    """`replace` gets a layer's first output, with a key that tells the layer's calls apart."""
    calls: collections.Counter[str] = collections.Counter()

    def hook(name: str, layer: Any, inputs: Any, output: Any) -> Any:
        if type(output) is tuple and output:
            return hook(name, layer, inputs, output[0]), *output[1:]
        if not is_float(output):
            return output
        calls[name] += 1
        return replace(f"{name}#{calls[name]}", output)

    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.callback(layer.register_forward_post_hook(partial(hook, name)).remove)
        yield
