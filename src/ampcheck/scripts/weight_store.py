"""Keeps the first run's weights on disk, so that reruns compute gradients at the same weights."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray

from ampcheck.paddle_internals.tensors import local_part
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

    def save(self, training: int, step: int, tensors: Mapping[str, Any]) -> bool:
        """Return False if the disk is too full. From then on nothing is saved."""
        # Whole sizes, so that all ranks decide alike.
        self._written += sum(4 * math.prod(t.shape) for t in tensors.values() if is_float(t))
        if self._written > self._limit:
            return False
        with self._file(training, step).open("wb") as file:
            for name, part in _local_parts(tensors).items():
                write_array(file, name, part.numpy())
        return True

    def restore(
        self, training: int, step: int, tensors: Mapping[str, Any], round_to: str | None = None
    ) -> bool:
        """Return False if the step was not saved. Matrices and filters are rounded on request."""
        if not (path := self._file(training, step)).exists():
            return False
        parts = _local_parts(tensors)
        with paddle.no_grad():
            for name, values in read_arrays(path):
                if (part := parts.get(name)) is None or list(values.shape) != list(part.shape):
                    continue
                if round_to and values.ndim > 1 and not tensors[name].stop_gradient:
                    values = rounded(values, round_to)
                paddle.assign(paddle.to_tensor(values).astype(part.dtype), part)
        return True

    def _file(self, training: int, step: int) -> Path:
        return self._folder / f"weights-{training}-{step}-rank{dist.get_rank()}"


def write_array(file: BinaryIO, name: str, values: NDArray[np.generic]) -> None:
    np.save(file, np.array(name))
    np.save(file, values)


def read_arrays(path: Path) -> Iterator[tuple[str, NDArray[np.floating]]]:
    """Yield what `write_array` wrote, with half precision widened."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while file.tell() < size:
            yield str(np.load(file)), widened(np.load(file))


def _local_parts(tensors: Mapping[str, Any]) -> dict[str, Any]:
    parts = {name: local_part(tensor) for name, tensor in tensors.items() if is_float(tensor)}
    return {name: part for name, part in parts.items() if part is not None}
