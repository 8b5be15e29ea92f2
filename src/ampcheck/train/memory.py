"""Asks Paddle's allocator how many bytes this rank holds, on a GPU or a CPU."""

import contextlib
import gc
from collections.abc import Iterator

import paddle

from ampcheck import paddle_internals
from ampcheck.record.probes import MemoryBytes
from ampcheck.record.trace import RankTrace

MEASURED_STEP = 2
"""By then the optimizer has its state, and a static graph its executor."""


def held() -> int:
    gc.collect()
    if paddle.get_device() == "cpu":
        return int(paddle_internals.host_memory("current_value"))
    return int(paddle.device.cuda.memory_allocated())


@contextlib.contextmanager
def measuring(seen: RankTrace) -> Iterator[None]:
    """Around one step's passes: the bytes before them, at their peak, and after them."""
    before, is_cpu = held(), paddle.get_device() == "cpu"
    if is_cpu:
        paddle_internals.host_memory("reset_peak_value")
    else:
        paddle.device.cuda.reset_max_memory_allocated()
    yield
    cuda = paddle.device.cuda
    peak = paddle_internals.host_memory("peak_value") if is_cpu else cuda.max_memory_allocated()
    seen.probes.memory = MemoryBytes(before, int(peak), held())
