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
from ampcheck.paddle_types import DistModel, Layer, Operation, Program
from ampcheck.record.probes import MemoryBytes
from ampcheck.record.trace import RankTrace
from ampcheck.train.static_values import OPTIMIZE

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
    if is_static:
        jobs = [_live_bytes(program) for program in training_programs(model)]
        kept = sum(live[-1] for live in jobs)
        held.append(held[0] + kept + max(max(live) - live[-1] for live in jobs))
    gc.collect()
    held.append(_allocated_bytes())
    seen.probes.memory = MemoryBytes(held[0], max(held), held[-1])


def _live_bytes(program: Program) -> list[int]:
    """Return the bytes that are live after each op. The last count is kept for later jobs.

    The update and ampcheck's own copies are left out, as they are in dygraph mode.
    """
    ops = program.global_block().ops
    places = {op.id(): len(ops) if "shadow_output" in op.name() else n for n, op in enumerate(ops)}
    changes = [0] * (len(ops) + 1)
    for place, op in enumerate(ops):
        is_counted = op.num_operands() and op.op_role != OPTIMIZE  # not weights or inputs
        for value in op.results() if is_counted else ():
            users = [user for user in value.all_used_ops() if not _is_copy(user)]
            if users and value.initialized() and value.is_dense_tensor_type():
                size = abs(math.prod(value.shape)) * size_of_dtype(value.dtype)
                changes[place] += size
                changes[max(places.get(user.id(), place) for user in users)] -= size
    return [0, *itertools.accumulate(changes[:-1])]


def _is_copy(op: Operation) -> bool:
    return bool(op.has_attr("output_name") and op.str_attr("output_name").startswith("ampcheck."))
