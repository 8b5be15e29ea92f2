"""Measures how many bytes Paddle's allocator holds on this rank, on a GPU or a CPU."""

import contextlib
import gc
import itertools
import math
from collections.abc import Iterator

import paddle

from ampcheck.paddle_internals.process import host_memory
from ampcheck.paddle_internals.static import training_programs
from ampcheck.paddle_internals.tensors import size_of_dtype
from ampcheck.paddle_types import DistModel, Layer, Program
from ampcheck.record.probes import MemoryBytes
from ampcheck.record.trace import RankTrace

MEASURED_STEP = 2
"""By this step the optimizer has its state, and a static graph has its executor."""


def _allocated_bytes() -> int:
    if paddle.get_device() == "cpu":
        return int(host_memory("current_value"))
    return int(paddle.device.cuda.memory_allocated())


@contextlib.contextmanager
def measuring(seen: RankTrace, model: Layer | DistModel) -> Iterator[None]:
    """Record the bytes held before the block, at most between its ops, and after it.

    The allocator's own peak would include the workspaces inside ops: 1 MiB for a Linear on CUDA.
    `model` is a network, which is measured after each layer, or the result of `dist.to_static`.
    """
    gc.collect()
    held, is_static = [_allocated_bytes()], not isinstance(model, paddle.nn.Layer)
    with contextlib.ExitStack() as hooks:
        for layer in () if is_static else model.sublayers():
            hook = layer.register_forward_post_hook(lambda *_: held.append(_allocated_bytes()))
            hooks.callback(hook.remove)
        yield
    programs = training_programs(model) if is_static else ()
    held += [held[0] + _most_live_bytes(program) for program in programs]
    gc.collect()
    held.append(_allocated_bytes())
    seen.probes.memory = MemoryBytes(held[0], max(held), held[-1])


def _most_live_bytes(program: Program) -> int:
    """Return the most bytes that lie between an op that has run and one that is still to run."""
    ops = program.global_block().ops
    # A shadow output is kept for a later job.
    places = {op.id(): len(ops) if "shadow_output" in op.name() else n for n, op in enumerate(ops)}
    changes = [0] * (len(ops) + 1)
    for place, op in enumerate(ops):
        for value in op.results() if op.num_operands() else ():  # not weights or inputs
            if not value.use_empty() and value.initialized() and value.is_dense_tensor_type():
                size = abs(math.prod(value.shape)) * size_of_dtype(value.dtype)
                changes[place] += size
                changes[max(places.get(user.id(), place) for user in value.all_used_ops())] -= size
    return max(itertools.accumulate(changes))
