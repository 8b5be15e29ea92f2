"""Gives a script's reruns the batches and dropout masks of its first run.

The same seeds are not enough where data comes from threads, worker processes or the clock.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial

import paddle

from ampcheck.paddle_internals.loaders import wrap_dataset_reads, wrap_next_batch
from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Array, Function, Nested, PaddleObject, Tensor
from ampcheck.scripts.input_log import InputLog
from ampcheck.scripts.wrapping import calling_package, wrap, wrapped

_LONGEST_WAIT_SECONDS = 5
"""The wait for the generator's lock is limited, as a dataset may be waiting for the training."""


class Batches:
    def __init__(self, log: InputLog, is_computing: Callable[[], bool]) -> None:
        """`is_computing` says whether a backward pass or an update is running."""
        self._log, self._is_computing = log, is_computing
        self.is_between_steps = True
        self._data_differs = False
        self._generator_lock = threading.RLock()

    def install(self) -> None:
        wrap(paddle, "seed", self._log.seed)
        wrap(paddle, "to_tensor", self._to_tensor)
        wrap_next_batch(partial(wrapped, self._next_batch))
        wrap_dataset_reads(partial(wrapped, self._read_dataset))

    @contextlib.contextmanager
    def same_masks(self) -> Iterator[None]:
        """Start a forward pass from the state that Paddle's generator had in the first run."""
        self.is_between_steps = False
        with self._holding_generator():
            state = self._log.first_value("generator", paddle.get_rng_state())
            if not self._log.records:
                paddle.set_rng_state(state)
            yield

    @contextlib.contextmanager
    def _holding_generator(self) -> Iterator[None]:
        """A DataLoader's thread draws from the same generator as dropout, so they take turns."""
        with contextlib.ExitStack() as stack:
            if self._log.is_in_rank and self._generator_lock.acquire(timeout=_LONGEST_WAIT_SECONDS):
                stack.callback(self._generator_lock.release)
            yield

    def _read_dataset(self, call: Function, /, *arguments: object, **options: object) -> Nested:
        with self._holding_generator():
            return call(*arguments, **options)

    def _next_batch(self, call: Function, iterator: PaddleObject) -> Nested:
        batch = call(iterator)
        items = paddle.utils.flatten(batch)
        own = [item.numpy() if _is_plain_tensor(item) else None for item in items]
        first = self._log.first_value("batch", own)
        if first is own or len(first) != len(own) or not paddle.in_dynamic_mode():
            return batch
        return paddle.utils.pack_sequence_as(batch, list(map(_with_values, items, first)))

    def _to_tensor(
        self, call: Function, data: object, *arguments: object, **options: object
    ) -> Tensor:
        """Give the first run's data, but only once data made between steps has differed.

        Within a step, the data may be a result of the training, which a rerun must compute itself.
        """
        tensor = call(data, *arguments, **options)
        is_main = threading.current_thread() is threading.main_thread()
        if isinstance(data, paddle.Tensor) or not is_main or not _is_plain_tensor(tensor):
            return tensor
        if self._is_computing() or calling_package() in ("paddle", "ampcheck"):
            return tensor
        own = tensor.numpy()
        first = self._log.first_value("tensor", own)
        if first is not own and own.size > 1 and own.dtype == first.dtype:
            is_same = own.shape == first.shape and own.tobytes() == first.tobytes()
            self._data_differs |= self.is_between_steps and not is_same
        return _with_values(tensor, first) if self._data_differs else tensor


def _is_plain_tensor(value: object) -> bool:
    return isinstance(value, paddle.Tensor) and local_part(value) is value


def _with_values(tensor: Tensor, values: Array | None) -> Tensor:
    if values is None or not _is_plain_tensor(tensor):
        return tensor
    replacement = paddle.to_tensor(values, place=tensor.place).astype(tensor.dtype)
    replacement.stop_gradient = tensor.stop_gradient
    return replacement
