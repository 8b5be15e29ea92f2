"""Corrects the CPU's Adam and AdamW where they differ from the CUDA kernels."""

import importlib

import numpy as np
import paddle
from paddle.base import core

from ampcheck.cpu_half import native
from ampcheck.paddle_internals.tensors import dense_gradient
from ampcheck.paddle_types import PaddleObject

_MOMENTS, _MASTER_WEIGHT, _LAZY_MODE = (3, 4, 5), 8, 13
"""Positions among the arguments of `adam_`."""
_RATE, _RATIO = 2, 13
"""Positions among the arguments of `adamw_`."""


class _CudaCore:
    """A proxy of Paddle's core that reports a CUDA build, so that AdamW accepts `lr_ratio`."""

    def is_compiled_with_cuda(self) -> bool:
        return True

    def __getattr__(self, name: str) -> object:
        return getattr(core, name)


def install() -> None:
    _apply_lr_ratio()
    _densify_sparse_gradients()


def _apply_lr_ratio() -> None:
    """Scale the whole rate by `lr_ratio`. The CPU kernel scales only the weight decay."""

    def update(*given: PaddleObject) -> PaddleObject:
        arguments = list(given)
        if arguments[_RATIO] != 1:
            arguments[_RATE], arguments[_RATIO] = arguments[_RATE] * arguments[_RATIO], 1.0
        return adamw(*arguments)

    adamw = native.replace(paddle._C_ops, "adamw_", update)
    native.replace(importlib.import_module("paddle.optimizer.adamw"), "core", _CudaCore())


def _densify_sparse_gradients() -> None:
    """The CPU's sparse kernel corrects the bias for the wrong step, and reads past the last row."""
    adam = paddle._C_ops.adam_

    def update(*arguments: PaddleObject) -> PaddleObject:
        weight, gradient, *rest = arguments
        if not isinstance(gradient, paddle.Tensor) or not gradient.is_selected_rows():
            return adam(*arguments)
        state = [arguments[index] for index in (0, *_MOMENTS, _MASTER_WEIGHT)]
        lazy = [tensor for tensor in state if tensor is not None and arguments[_LAZY_MODE]]
        before = [tensor.numpy().copy() for tensor in lazy]
        result = adam(weight, dense_gradient(gradient, weight), *rest)
        rows = np.unique(gradient.rows())
        for tensor, values in zip(lazy, before, strict=True):  # only the used rows move
            values[rows] = tensor.numpy()[rows]
            paddle.assign(paddle.to_tensor(values), tensor)
        return result

    native.replace(paddle._C_ops, "adam_", update)
