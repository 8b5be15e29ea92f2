"""Notices a loop that tests its loss, finds it not finite, and goes on to the next batch.

Such a loss never reaches a backward pass, which is where all other losses are recorded.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import paddle

from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Function, Layer, Tensor
from ampcheck.record.halves import widened
from ampcheck.record.recorder import is_float
from ampcheck.scripts.notes import DroppedLoss, TrainingNotes
from ampcheck.scripts.wrapping import calling_package, users_line, wrap

_TESTS = ("isnan", "isinf", "isfinite")
_READS = ("item", "numpy")
"""`float()`, `tolist()` and NumPy's conversion call `numpy`."""


class LossGuard:
    def __init__(self, is_computing: Callable[[], bool], on_drop: Callable[[], None]) -> None:
        """`is_computing` says whether a forward pass, a backward pass or an update is running."""
        self._is_computing, self._on_drop = is_computing, on_drop
        self._pending: dict[int, Sequence[TrainingNotes]] = {}
        """The trainings of each network, by id, whose forward pass has had no backward pass."""
        self._found: tuple[str, float] | None = None
        self._is_reading = False

    def install(self) -> None:
        for name in _TESTS:
            wrap(paddle, name, self._inspect)
        for name in (*_TESTS, *_READS):
            wrap(paddle.Tensor, name, self._inspect)

    def see_forward(self, network: Layer, trainings: Sequence[TrainingNotes]) -> None:
        """`trainings` are those that this pass can give gradients."""
        if id(network) in self._pending:
            self.end_batch()
        if trainings and network.training:
            self._pending[id(network)] = trainings

    def see_backward(self) -> None:
        self._pending, self._found = {}, None

    def end_batch(self) -> None:
        """Note a non-finite loss as dropped, since its forward pass will get no backward pass."""
        pending, found = self._pending, self._found
        self._pending, self._found = {}, None
        if found:
            trainings = {notes.number: notes for group in pending.values() for notes in group}
            for notes in trainings.values():
                notes.dropped_losses.append(DroppedLoss(len(notes.steps), *found))
            self._on_drop()

    def _inspect(self, call: Function, /, *arguments: object, **options: object) -> object:
        if self._pending and not (self._found or self._is_reading or self._is_computing()):
            self._is_reading = True
            try:
                value = _not_finite_value(next(iter([*arguments, *options.values()]), None))
            finally:
                self._is_reading = False
            if value is not None and calling_package() != "ampcheck":
                self._found = users_line(), value
        return call(*arguments, **options)


def _not_finite_value(tensor: Tensor) -> float | None:
    """Return a scalar's value if it is not finite, or NaN if a network's output has a NaN."""
    if not is_float(tensor) or (part := local_part(tensor)) is None:
        return None
    if math.prod(tensor.shape) == 1:
        value = float(widened(part.numpy()).sum())
        return None if math.isfinite(value) else value
    has_nan = not tensor.stop_gradient and np.isnan(widened(part.numpy())).any()
    return math.nan if has_nan else None
