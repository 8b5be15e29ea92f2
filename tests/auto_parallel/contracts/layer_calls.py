"""Compares a layer with its NumPy formula on one rank, and with that result when it is split."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import (
    ROUNDING,
    filled,
    mesh_of,
    near,
    numbers,
    placements,
    split,
    whole,
)
from paddle import nn

from ampcheck.contracts.rank import contained

BATCH = {0: 0}
_FP32 = 1e-5


@dataclass(frozen=True)
class Use:
    """One way to call a layer or a function."""

    name: str
    make: Callable[[], Any]
    inputs: Sequence[Any]
    formula: Callable[..., Any]
    """In NumPy, of the inputs and then the parameters."""
    splits: Sequence[dict] = (BATCH,)
    """Each has the dims to split, by an input's position or a parameter's name."""


def call(function, *inputs, formula, splits=(BATCH,), **options):
    """Return a Use of a layer's class or of a function. Either gets the options."""
    shown = {key: "..." if np.ndim(value) > 1 else value for key, value in options.items()}
    name = f"{function.__name__}({', '.join(f'{key}={value!r}' for key, value in shown.items())})"
    if isinstance(function, type):
        return Use(name, lambda: filled(function(**options), 50), inputs, formula, splits)
    return Use(name, lambda: functools.partial(function, **options), inputs, formula, splits)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _results(use, mesh, dims, half=None):
    """Return the output, and the gradients of the float inputs and of the parameters."""
    layer = use.make()
    if is_layer := isinstance(layer, nn.Layer):
        for path, owner in layer.named_sublayers(include_self=True) if mesh else ():
            for name, parameter in list(owner.named_parameters(include_sublayers=False)):
                where = placements(mesh, dims.get(f"{path}.{name}".lstrip(".")))
                setattr(owner, name, dist.shard_tensor(parameter, mesh, where))
    inputs = [
        split(values, mesh, dims.get(index), grad=values.dtype == np.float32)
        for index, values in enumerate(use.inputs)
    ]
    with paddle.amp.auto_cast(enable=bool(half), dtype=half or "float16"):
        output = layer(*inputs).astype("float32")
    weights = numbers(9, *output.shape) + np.float32(0.25)
    (output * split(np.asarray(weights), mesh)).sum().backward()
    leaves = [*inputs, *(layer.parameters() if is_layer else ())]
    # A mean over split rows has the shape [1], and on one rank none.
    return [
        np.atleast_1d(whole(output)),
        *(whole(leaf.grad) for leaf in leaves if not leaf.stop_gradient),
    ]


def _alone(use):
    layer = use.make()
    parameters = (
        [parameter.numpy() for parameter in layer.parameters()]
        if isinstance(layer, nn.Layer)
        else []
    )
    wanted = np.atleast_1d(use.formula(*use.inputs, *parameters))
    yield near(f"{use.name} follows its formula", _results(use, None, {})[0], wanted, _FP32)


def _split(bench, use, dims):
    mesh = mesh_of(mp=bench.case.ranks)
    for half, share in ((None, _FP32), (bench.half, 4 * ROUNDING[bench.case.dtype])):
        actual, wanted = _results(use, mesh, dims, half), _results(use, None, {})
        for index, (got, expected) in enumerate(zip(actual, wanted, strict=True)):
            what = f"gradient {index}" if index else "output"
            claim = (
                f"{use.name} split {dims} has one rank's {what}{' under auto_cast' * bool(half)}"
            )
            yield (claim, got, None) if expected is None else near(claim, got, expected, share)


def claims_about(bench, uses):
    """Check the formulas on one rank, and the splits on two."""
    for use in uses:
        if bench.case.ranks == 1:
            yield from contained(use.name, _alone, use)
        for dims in use.splits if bench.case.ranks == 2 else ():
            yield from contained(f"{use.name} split {dims}", _split, bench, use, dims)
