"""Measures how many bytes Paddle's allocator holds on this rank, on a GPU or a CPU."""

import contextlib
import gc
from collections.abc import Iterator

import paddle

from ampcheck import paddle_internals
from ampcheck.record.probes import MemoryBytes
from ampcheck.record.trace import RankTrace

MEASURED_STEP = 2
"""By this step the optimizer has its state, and a static graph has its executor."""


def allocated_bytes() -> int:
    gc.collect()
    if paddle.get_device() == "cpu":
        return int(paddle_internals.host_memory("current_value"))
    return int(paddle.device.cuda.memory_allocated())


@contextlib.contextmanager
def measuring(seen: RankTrace) -> Iterator[None]:
    """Record the bytes allocated_bytes before the block, at its peak, and after it."""
    before, is_cpu = allocated_bytes(), paddle.get_device() == "cpu"
    if is_cpu:
        paddle_internals.host_memory("reset_peak_value")
    else:
        paddle.device.cuda.reset_max_memory_allocated()
    yield
    cuda = paddle.device.cuda
    peak = paddle_internals.host_memory("peak_value") if is_cpu else cuda.max_memory_allocated()
    seen.probes.memory = MemoryBytes(before, int(peak), allocated_bytes())
