"""Builds and trains small programs with paddle.static, on one rank."""

import contextlib

import numpy as np
import paddle
from paddle import nn, static

from ampcheck.contracts.bench import GRADIENT, WEIGHT
from ampcheck.record.halves import from_bfloat16_bits


@contextlib.contextmanager
def new_program(is_old=False):
    """Build and run in a new program and scope, of PIR or of the old static graph."""
    paddle.enable_static()
    try:
        with (
            paddle.pir_utils.OldIrGuard() if is_old else contextlib.nullcontext(),
            static.program_guard(static.Program(), static.Program()),
            static.scope_guard(static.Scope()),
        ):
            yield
    finally:
        paddle.disable_static()


class Weight(nn.Layer):
    """Returns a loss whose gradient is its input."""

    def __init__(self, dtype="float32", **attributes):
        super().__init__()
        start = nn.initializer.Assign(WEIGHT.astype(np.float32))
        options = paddle.ParamAttr(initializer=start, **attributes)
        self.weight = self.create_parameter([4], options, dtype)

    def forward(self, gradient):
        return 4 * paddle.mean(self.weight.astype("float32") * gradient)  # the old graph has no sum


def loss_of(layers, sizes=(1,)):
    gradient = static.data("gradient", [4], "float32")
    terms = [layer(size * gradient) for layer, size in zip(layers, sizes, strict=True)]
    return sum(terms[1:], terms[0])


def run(gradients, scheduler=None):
    executor = static.Executor()
    executor.run(static.default_startup_program())
    for gradient in gradients:
        executor.run(feed={"gradient": np.float32(gradient)})
        if scheduler:
            scheduler.step()


def values_of(layers):
    scope = static.global_scope()
    tensors = [scope.find_var(layer.weight.name).get_tensor() for layer in layers]
    arrays = map(np.array, tensors)
    return [from_bfloat16_bits(a) if a.dtype == np.uint16 else a for a in arrays]


def stepped(make_optimizer, attributes, sizes, gradients=(GRADIENT,), is_old=False):
    """Return the trained values of a Weight for each entry of `attributes`."""
    with new_program(is_old):
        layers = [Weight(**each) for each in attributes]
        make_optimizer().minimize(loss_of(layers, sizes))
        run(gradients)
        return values_of(layers)
