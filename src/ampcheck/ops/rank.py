"""Runs trials on the ranks, and records their tensors for `outcomes` to compare."""

import functools
import re
import warnings
from collections.abc import Sequence
from types import CodeType

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.incubate.nn.functional

from ampcheck.batch_runner.rank import run_tasks
from ampcheck.ops import pieces, table
from ampcheck.ops.entries import TensorPart, TrialEntry
from ampcheck.ops.trials import OpTrial, gradient_placements
from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Mesh, Placement, Tensor
from ampcheck.record.halves import from_bfloat16_bits
from ampcheck.record.placements import placement_source, placement_words

_NAMES = {"paddle": paddle, "F": paddle.nn.functional, "np": np, "dist": dist}
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MESSAGE_LENGTH = 1500


def run(payload: object) -> None:
    warnings.simplefilter("ignore")
    references: dict[tuple[table.Sample, str], TrialEntry] = {}

    def run_trial(task: OpTrial) -> TrialEntry:
        sample = table.sample(task.sample.op, task.sample.text, task.sample.is_uneven)
        trial, entry = OpTrial(sample, task.axes, task.precision), TrialEntry()
        key = trial.sample, trial.precision
        if key not in references:
            references[key] = attempt(trial, is_placed=False)
            if dist.get_rank() == 0:
                entry["reference"] = references[key]
        if "raised" not in references[key]:
            entry |= attempt(trial, is_placed=True)
        return entry

    run_tasks(payload, OpTrial, run_trial)


def attempt(trial: OpTrial, is_placed: bool) -> TrialEntry:
    """Run the forward and backward pass, on distributed tensors or else on dense ones."""
    inputs = {}
    for tensor, words in zip(trial.sample.inputs, trial.placements.values(), strict=True):
        dtype = tensor.dtype(trial.precision)
        inputs[tensor.name] = _tensor(tensor.source, dtype, words if is_placed else ())
        inputs[tensor.name].stop_gradient = not tensor.needs_gradient
    stage, axes = "forward", len(trial.axes) if is_placed else 0
    tensors: dict[str, TensorPart | None] = {}
    try:
        outputs = _call(trial, inputs)
        tensors |= {name: _part_of(output, axes) for name, output in outputs.items()}
        stage, ends, gradients = "backward", [], []
        for index, (name, output) in enumerate(outputs.items()):
            seen = tensors[name]
            if seen and seen.dtype in _FLOATS and not output.stop_gradient:
                words = gradient_placements(trial.gradient[:axes], seen.placements, seen.shape)
                source = table.gradient_source(index, tuple(seen.shape))
                ends.append(output)
                gradients.append(_tensor(source, seen.dtype, words))
        if ends:
            paddle.autograd.backward(ends, gradients)
            tensors |= {f"{name}.grad": _part_of(x.grad, axes) for name, x in inputs.items()}
    except Exception as error:
        message = re.sub(r"(?s).*Error Message Summary:\s*-+", "", str(error)).strip()
        raised = [stage, type(error).__name__, message[:_MESSAGE_LENGTH]]
        return {"tensors": tensors, "raised": raised}
    return {"tensors": tensors}


def _call(trial: OpTrial, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    code = _compiled(trial.sample.source)
    if trial.precision == "fp32":
        result = eval(code, _NAMES, inputs)
    else:
        with paddle.amp.auto_cast(**table.amp_options(trial.precision)):
            result = eval(code, _NAMES, inputs)
    if isinstance(result, list | tuple):
        return {f"out[{index}]": out for index, out in enumerate(result) if out is not None}
    return {"out": result}


@functools.cache
def _compiled(source: str) -> CodeType:
    return compile(source, "<sample>", "eval")


def _tensor(source: str, dtype: str, words: tuple[str, ...]) -> Tensor:
    """Make an input with these placements, or a dense one if there are none."""
    local = _local(source, dtype, words).clone()
    if not words:
        return local
    shape, (mesh, placements) = list(table.values_of(source).shape), _layout(words)
    if not shape:  # the constructor would take `local` for the whole
        return dist.auto_parallel.api.dtensor_from_local(local, mesh, placements)
    return paddle.Tensor(local, dims=shape, process_mesh=mesh, placements=placements)


@functools.cache
def _local(source: str, dtype: str, words: tuple[str, ...]) -> Tensor:
    values = pieces.piece(table.values_of(source), words, dist.get_rank() if words else 0)
    return paddle.to_tensor(np.array(values)).astype(dtype)


@functools.cache
def _layout(words: Sequence[str]) -> tuple[Mesh, list[Placement]]:
    ranks = np.arange(1 << len(words)).reshape([2] * len(words))
    return dist.ProcessMesh(ranks), [eval(placement_source(word), {"dist": dist}) for word in words]


def _part_of(tensor: Tensor, axes: int) -> TensorPart | None:
    if (local := local_part(tensor)) is None:
        return None
    dtype, values = str(tensor.dtype).removeprefix("paddle."), local.numpy()
    if local.dtype == paddle.bfloat16:
        values = from_bfloat16_bits(values)
    words = placement_words(tensor) if tensor.is_dist() else ("R",) * axes
    return TensorPart(dtype, list(tensor.shape), list(words), values)
