"""Adam on a sparse embedding's gradient, computed as the CUDA kernel does.

The CPU kernel uses the wrong step for bias correction, and reads past the gradient's last row.
"""

import numpy as np
import paddle

from ampcheck.cpu_half import native
from ampcheck.paddle_internals.tensors import dense_gradient
from ampcheck.paddle_types import PaddleObject

_MOMENTS, _MASTER_WEIGHT, _LAZY_MODE = (3, 4, 5), 8, 13
"""Positions among the op's arguments."""


def install() -> None:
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
