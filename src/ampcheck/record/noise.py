"""Adds noise like half-precision rounding to an fp32 pass, to measure how far its results move.

No AMP code takes part, so a fault in AMP cannot raise its own bound. The noise comes from a NumPy
generator, so dropout keeps its masks, and replicas that share a seed stay equal.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck.cases.orders import NoiseOrders
from ampcheck.paddle_internals.ops import wrapped_operation
from ampcheck.paddle_internals.tensors import local_part, set_values, values_of
from ampcheck.paddle_types import Array, Function, Layer, Nested, PaddleObject, Tensor
from ampcheck.record.halves import rounded
from ampcheck.thresholds import NOISE


class Noise:
    def __init__(
        self,
        size: float,
        seed: int | Sequence[int],
        quantum: float = 0.0,
        is_detailed: bool = False,
    ) -> None:
        """Each number is multiplied by a random factor within `size` of 1.

        Gradients are also rounded to multiples of `quantum`, as fp16 rounds its smallest numbers.
        `is_detailed` draws separate factors for an output and its gradient, which is slower. With
        shared factors, a gradient that a later norm cancels stays zero, unlike in real rounding.
        """
        self._quantum, self._is_detailed = quantum, is_detailed
        self._size, self._generator = size, np.random.default_rng(seed)
        self._latest: Tensor = None

    def factors(self, shape: Sequence[int]) -> Array:
        factors = np.asarray(self._generator.random(shape, np.float32))
        factors *= 2  # in place, since this runs for every layer of every pass
        factors -= 1
        factors *= self._size
        factors += 1
        return factors

    def on_weight(self, values: Array, dtype: str) -> Array:
        """Return the weight with noise. Detailed noise follows the weight's real rounding error.

        Those errors are not independent: after Adam's first step, they follow the gradient.
        """
        if self._is_detailed and dtype != "fp32":
            half, strength = rounded(values, dtype), self._size / NOISE[dtype]
            if not np.array_equal(half, values):
                return half if strength == 1 else np.asarray(values + strength * (half - values))
        return values * self.factors(values.shape)

    @contextlib.contextmanager
    def in_layers(self, network: Layer) -> Iterator[None]:
        """Add noise to the data and to each layer's output, and so to their gradients too."""
        with contextlib.ExitStack() as hooks:
            for _, layer in network.named_sublayers(include_self=True):
                if layer.parameters(include_sublayers=False):
                    hooks.callback(layer.register_forward_pre_hook(self._on_inputs).remove)
                hooks.callback(layer.register_forward_post_hook(self._on_output).remove)
                if self._is_detailed and type(layer) in (nn.Linear, nn.Conv2D):
                    hooks.enter_context(self._in_repeated_calls(layer))
            yield

    @contextlib.contextmanager
    def _in_repeated_calls(self, layer: Layer) -> Iterator[None]:
        """Add noise to the parameter gradients of each call of `layer` after the first.

        AMP rounds each call's gradient before they are summed, and the sum may nearly cancel, as
        for the real and the fake batch of a GAN.
        """
        own, calls = dict(layer.named_parameters(include_sublayers=False)), itertools.count()

        def shadow(*_: PaddleObject) -> None:
            for name, weight in own.items() if next(calls) else ():
                if not (weight.stop_gradient or weight.is_dist()):
                    errors = paddle.to_tensor(self.factors(weight.shape) - 1)
                    layer.__dict__[name] = weight + (weight - weight.detach()) * errors

        def restore(*_: PaddleObject) -> None:
            for name in own:
                layer.__dict__.pop(name, None)

        with contextlib.ExitStack() as hooks:
            hooks.callback(layer.register_forward_pre_hook(shadow).remove)
            hooks.callback(layer.register_forward_post_hook(restore).remove)
            yield

    @contextlib.contextmanager
    def in_cross_entropy(self) -> Iterator[None]:
        """Add noise to the probabilities p. At a small loss, O2's p - 1 is mostly rounding."""

        def noisy(op: Function) -> Function:
            def call(logits: Tensor, *arguments: PaddleObject) -> Nested:
                softmax, loss = op(logits, *arguments)
                if logits.stop_gradient or logits.dtype != paddle.float32:
                    return softmax, loss
                errors = softmax.detach() * paddle.to_tensor(self.factors(logits.shape) - 1)
                # This keeps the loss, and adds `errors` to the gradient of rows not ignored.
                zero = (errors * (logits - logits.detach())).sum(arguments[-1], keepdim=True)
                return softmax, loss + zero * (loss != 0).astype(loss.dtype)

            return call

        with wrapped_operation("cross_entropy_with_softmax", noisy):
            yield

    def _on_inputs(self, _layer: Layer, inputs: tuple[Nested, ...]) -> tuple[Nested, ...]:
        if inputs and self._takes_noise(inputs[0]) and inputs[0].stop_gradient:
            return self._with_noise(inputs[0]), *inputs[1:]
        return inputs

    def _on_output(self, layer: Layer, inputs: Nested, output: Nested) -> Nested:
        if type(output) is tuple and output:
            return self._on_output(layer, inputs, output[0]), *output[1:]
        # An output that depends on no parameter may be a mask or an index, and must stay exact.
        if self._takes_noise(output) and (
            not output.stop_gradient or layer.parameters(include_sublayers=False)
        ):
            return self._with_noise(output)
        return output

    def _takes_noise(self, value: Nested) -> bool:
        """A container returns its last layer's output, which has noise already."""
        is_float = isinstance(value, paddle.Tensor) and value.dtype == paddle.float32
        return is_float and value is not self._latest

    def _with_noise(self, tensor: Tensor) -> Tensor:
        factors = self.factors(tensor.shape)
        self._latest = tensor * paddle.to_tensor(factors)
        if self._is_detailed and not tensor.stop_gradient:
            rest = paddle.to_tensor(self.factors(tensor.shape) - factors)
            self._latest = self._latest + tensor.detach() * rest
        # Paddle cannot take a hook's result on the ranks of another pipeline stage.
        is_here = not tensor.is_dist() or dist.get_rank() in tensor.process_mesh.process_ids
        if self._quantum and is_here and not self._latest.stop_gradient:
            self._latest.register_hook(self._quantized)
        return self._latest

    def _quantized(self, gradient: Tensor) -> Tensor:
        return paddle.round(gradient * (1 / self._quantum)) * self._quantum


@contextlib.contextmanager
def rounding_noise(network: Layer, orders: NoiseOrders, seed: int, step: int) -> Iterator[None]:
    """Add noise to one forward and backward pass, and restore the weights afterwards."""
    kept = []
    for index, (_, parameter) in enumerate(network.named_parameters()):
        local = local_part(parameter)
        if local is not None and local.dtype == paddle.float32:
            kept.append((local, values := values_of(local).copy()))
            noise = Noise(orders.size, (seed, 1, index, orders.seed), is_detailed=True)
            set_values(local, noise.on_weight(values, orders.dtype))
    quantum = orders.quantum.get(step, 0)
    noise = Noise(orders.size, (seed, 0, 0, orders.seed), quantum, is_detailed=True)
    in_loss = noise.in_cross_entropy() if orders.in_loss else contextlib.nullcontext()
    try:
        with noise.in_layers(network), in_loss:
            yield
    finally:
        for local, values in kept:
            set_values(local, values)
