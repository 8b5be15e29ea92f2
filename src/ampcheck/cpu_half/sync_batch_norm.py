"""SyncBatchNorm, which Paddle has for CUDA only.

As in the CUDA kernel, each rank's statistics count equally, the output has the input's dtype, and
the gradients of the scale and the bias are the rank's own.
"""

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.cpu_half import native
from ampcheck.paddle_types import Array, Nested, PaddleObject, Tensor


def install() -> None:
    def normalise(x: Tensor, *arguments: PaddleObject) -> Nested:
        if not paddle.in_dynamic_mode() or x.is_dist():
            return original(x, *arguments)
        return _SyncBatchNorm.apply(x, *arguments[:8]), *[None] * 5

    original = native.replace(paddle._C_ops, "sync_batch_norm_", normalise)


class _SyncBatchNorm(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    @np.errstate(all="ignore")
    def forward(context: PaddleObject, x: Tensor, *arguments: PaddleObject) -> Nested:
        *tensors, is_test, momentum, epsilon, layout = arguments
        channel = 1 if layout == "NCHW" else x.ndim - 1
        axes = tuple(axis for axis in range(x.ndim) if axis != channel)
        values = _array(x)
        mean, variance, scale, bias = (np.expand_dims(_array(t), axes) for t in tensors)
        if not is_test:
            running = mean, variance
            mean, mean_square = _means_over_ranks(axes, values, np.square(values, dtype=float))
            variance = np.maximum(mean_square - mean**2, 0)
            for tensor, old, new in zip(tensors, running, (mean, variance), strict=False):
                tensor.set_value(_like(tensor, momentum * old + (1 - momentum) * new))
        inverse_deviation = (variance + epsilon) ** -0.5
        normalised = ((values - mean) * inverse_deviation).astype(values.dtype)
        context.saved = axes, is_test, normalised, scale * inverse_deviation
        context.save_for_backward(x, *tensors[2:])
        return _like(x, normalised * scale + bias)

    @staticmethod
    @np.errstate(all="ignore")
    def backward(context: PaddleObject, gradient: Tensor) -> Nested:
        axes, is_test, normalised, factor = context.saved
        x, scale, bias = context.saved_tensor()
        values = _array(gradient)
        products = values * normalised
        shift, stretch = (0, 0) if is_test else _means_over_ranks(axes, values, products)
        of_x = factor * (values - shift - normalised * stretch)
        of_x, of_scale, of_bias = (
            None if tensor.stop_gradient else _like(tensor, result)
            for tensor, result in (
                (x, of_x),
                (scale, products.sum(axes, dtype=float)),
                (bias, values.sum(axes, dtype=float)),
            )
        )
        return of_x, None, None, of_scale, of_bias


def _means_over_ranks(axes: tuple[int, ...], *arrays: Array) -> Array:
    means = np.stack([array.mean(axes, dtype=float, keepdims=True) for array in arrays])
    if not dist.is_initialized():
        return means
    dist.all_reduce(total := paddle.to_tensor(means))
    return np.asarray(total.numpy() / dist.get_world_size())


def _array(tensor: Tensor) -> Array:
    is_half = tensor.dtype in (paddle.float16, paddle.bfloat16)
    return np.asarray((tensor.detach().astype("float32") if is_half else tensor).numpy())


def _like(tensor: Tensor, values: Array) -> Tensor:
    return paddle.to_tensor(values.reshape(tensor.shape)).astype(tensor.dtype)
