"""Measures the largest magnitude of each op's fp16 results, with Paddle's tensor checker."""

import contextlib
import functools
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle
from paddle.amp import debugging

from ampcheck.record.probes import Peak

_RESULT = re.compile(r"op=(\w+).*dtype=fp16\].*max=(\S+), min=(\S+),")


@contextlib.contextmanager
def watching_peaks(network: Any) -> Iterator[list[Peak]]:
    """Watch one forward and backward pass. The list is filled when the block ends."""
    peaks: list[Peak] = []
    running = [""]
    latest: list[Any] = []
    offsets = [(0, "")]  # from this byte of the checker's log on, this layer is running

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def note_offset(name: str, _gradient: Any = None) -> None:
            offsets.append((sum(file.stat().st_size for file in Path(folder).iterdir()), name))

        def enter(name: str, _layer: Any, _inputs: Any) -> None:
            running.append(name)
            note_offset(name)

        def leave(name: str, _layer: Any, _inputs: Any, output: Any) -> None:
            running.pop()
            note_offset(running[-1])
            is_own = isinstance(output, paddle.Tensor) and not any(
                output is last for last in latest
            )
            if is_own and not output.stop_gradient:  # a container returns its last layer's output
                latest[:] = [output]
                output.register_hook(functools.partial(note_offset, name))

        for name, layer in network.named_sublayers():
            stack.callback(layer.register_forward_pre_hook(functools.partial(enter, name)).remove)
            stack.callback(layer.register_forward_post_hook(functools.partial(leave, name)).remove)
        every_result = debugging.DebugMode.CHECK_ALL
        debugging.enable_tensor_checker(debugging.TensorCheckerConfig(True, every_result, folder))
        stack.callback(debugging.disable_tensor_checker)
        yield peaks
        log = "".join(file.read_text() for file in Path(folder).iterdir())

    starts = dict(offsets)
    for (start, name), end in zip(starts.items(), [*list(starts)[1:], len(log)], strict=True):
        for line in log[start:end].splitlines():
            if found := _RESULT.search(line):
                peak = max(abs(float(found[2])), abs(float(found[3])))
                peaks.append(Peak(name, found[1], math.inf if "[ERROR]" in line else peak))
