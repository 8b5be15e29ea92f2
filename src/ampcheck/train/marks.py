"""Records marks, which show that a feature had an effect. `FEATURES` lists the required ones.

Paddle silently ignores many options, and such a run would trivially equal its twin.
"""

import contextlib
import functools
from collections.abc import Iterator

import paddle
from paddle import nn

from ampcheck.paddle_internals.ops import wrapped_operation
from ampcheck.paddle_internals.static import job_types, training_programs
from ampcheck.paddle_internals.tensors import wrapped_expert_all_to_all
from ampcheck.paddle_types import (
    DistModel,
    Function,
    Layer,
    Nested,
    Operation,
    PaddleObject,
    Tensor,
)
from ampcheck.record.trace import RankTrace

_FUSED_OPS = ("flash_attn", "fused_rotary_position_embedding", "swiglu", "rms_norm")
_DEFAULT_STREAMS = ("", "default", "DefaultStream")


def mark(seen: RankTrace, label: str) -> None:
    if label not in seen.probes.marks:
        seen.probes.marks.append(label)


def marking(seen: RankTrace, label: str, function: Function) -> Function:
    def call(*arguments: PaddleObject, **keywords: PaddleObject) -> PaddleObject:
        mark(seen, label)
        return function(*arguments, **keywords)

    return call


@contextlib.contextmanager
def of_calls(seen: RankTrace) -> Iterator[None]:
    """Record a mark for each fused op that is called. In dygraph mode, a called op has run."""
    ops = {name: name for name in _FUSED_OPS}
    ops["fused_rms_norm_ext"] = "rms_norm"  # its name before Paddle 3.3.1
    ops["flash_attn_grad"] = "ring attention"  # nothing else calls it from Python
    with contextlib.ExitStack() as stack:
        for name, label in ops.items():
            wrapper = functools.partial(marking, seen, label)
            stack.enter_context(wrapped_operation(name, wrapper))
        wrapper = functools.partial(marking, seen, "expert all-to-all")
        stack.enter_context(wrapped_expert_all_to_all(wrapper))
        yield


def of_lists(seen: RankTrace, network: Layer) -> None:
    """Record whether each embedding returns half, and a sum under the same auto_cast fp32."""

    def hook(_layer: Layer, _inputs: Nested, output: Tensor) -> None:
        if output.dtype != paddle.float32 and output.dtype != paddle.pir.core.DataType.FLOAT32:
            mark(seen, "embedding in half")
            if output.detach().sum(-1).dtype != output.dtype:
                mark(seen, "sum in fp32")

    for layer in network.sublayers():
        if isinstance(layer, nn.Embedding):
            layer.register_forward_post_hook(hook)


def of_programs(seen: RankTrace, model: DistModel) -> None:
    """Record marks for the ops and jobs that Paddle's passes have left in a static graph."""
    ops = [op for job in training_programs(model) for op in job.global_block().ops]
    recomputed = set()
    for op in ops:
        name = op.name().partition(".")[2].rstrip("_")
        mark(seen, "rms_norm" if name == "fused_rms_norm_ext" else name)
        if _text(op, "execution_stream") not in _DEFAULT_STREAMS:
            mark(seen, f"overlapped {name}")
        if _text(op, "parameter_name").startswith("shared_"):
            mark(seen, "shared parameter")
        if op.has_attr("bwd_recompute_id"):
            recomputed.add(name)
    if recomputed:
        mark(seen, "recomputed ops")
    if recomputed and "matmul" not in recomputed:
        mark(seen, "kept matmuls")
    if any(job.startswith("backward_w") for job in job_types(model)):
        mark(seen, "jobs for the weights' gradients")


def _text(op: Operation, attribute: str) -> str:
    return str(op.str_attr(attribute)) if op.has_attr(attribute) else ""
