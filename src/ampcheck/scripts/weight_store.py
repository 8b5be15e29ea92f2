"""Keeps the first run's weights on disk, so that reruns compute gradients at the same weights."""

import math
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import paddle.distributed as dist

from ampcheck.paddle_internals.tensors import local_part, set_values, values_of
from ampcheck.paddle_types import Array, Tensor
from ampcheck.record.halves import rounded, widened
from ampcheck.record.recorder import is_float
from ampcheck.scripts.orders import ScriptOrders

_BYTES_AT_FINE_SPACING = 1 << 30
_FINE_SPACING, _COARSE_SPACING = 25, 4
"""The gap between compared steps is the step's number divided by this.

So the first 50 steps, or the first 8, are all compared, and the cost of a long run grows slowly.
"""


class WeightStore:
    """Each rank keeps its own part of every tensor."""

    def __init__(self, orders: ScriptOrders) -> None:
        self._folder, self._limit, self._written = Path(orders.scratch), orders.disk_bytes, 0
        self.is_needed = False
        """Whether any of the script's networks has run in half precision."""

    def is_due(self, step: int, last_compared: int) -> bool:
        spacing = _FINE_SPACING if self._written < _BYTES_AT_FINE_SPACING else _COARSE_SPACING
        return step - last_compared >= step // spacing

    def save(self, training: int, step: int, tensors: Mapping[str, Tensor]) -> bool:
        """Return False if the disk is too full. From then on nothing is saved."""
        # Whole sizes, so that all ranks decide alike.
        self._written += sum(4 * math.prod(t.shape) for t in tensors.values() if is_float(t))
        if self._written > self._limit:
            return False
        with self._file(training, step).open("wb") as file:
            for name, part in _local_parts(tensors).items():
                write_array(file, name, values_of(part))
        return True

    def restore(
        self, training: int, step: int, tensors: Mapping[str, Tensor], round_to: str | None = None
    ) -> bool:
        """Return False if the step was not saved. Matrices and filters are rounded on request."""
        if not (path := self._file(training, step)).exists():
            return False
        parts = _local_parts(tensors)
        for name, values in read_arrays(path):
            if (part := parts.get(name)) is None or list(values.shape) != list(part.shape):
                continue
            if _is_rounded_buffer(tensors[name], part, values):
                continue
            if round_to and values.ndim > 1 and not tensors[name].stop_gradient:
                values = rounded(values, round_to)
            set_values(part, values)
        return True

    def _file(self, training: int, step: int) -> Path:
        return self._folder / f"weights-{training}-{step}-rank{dist.get_rank()}"


def write_array(file: BinaryIO, name: str, values: Array) -> None:
    pickle.dump((name, values), file, pickle.HIGHEST_PROTOCOL)


def read_arrays(path: Path) -> Iterator[tuple[str, Array]]:
    """Yield what `write_array` wrote, with half precision widened."""
    with path.open("rb") as file:
        while file.peek(1):
            name, values = pickle.load(file)
            yield name, widened(values)


def _is_rounded_buffer(tensor: Tensor, part: Tensor, saved: Array) -> bool:
    """Return whether `saved` is only decorate's cast of a buffer, which fp32 must not inherit."""
    if hasattr(tensor, "trainable"):
        return False
    own = widened(values_of(part))
    return any(np.array_equal(rounded(own, half), saved) for half in ("fp16", "bf16"))


def _local_parts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parts = {name: local_part(tensor) for name, tensor in tensors.items() if is_float(tensor)}
    return {name: part for name, part in parts.items() if part is not None}
