"""Gives a loss scaler to a script that has none, so that it can be tried in fp16."""

from typing import Any

import paddle
import paddle.distributed as dist

from ampcheck.paddle_internals.amp import has_unscaled
from ampcheck.scripts.networks import parameters_of
from ampcheck.scripts.wrapping import wrap

_INITIAL_SCALE = 2.0**12
"""From Paddle's default of 2**16, a short run would spend many of its steps backing off."""


class AddedScaler:
    """A method that takes `call` replaces a function of Paddle's. `call` is that function."""

    def __init__(self, optimizers: list[Any]) -> None:
        """`optimizers` grows as the script makes them."""
        self._optimizers = optimizers
        self._scaler: Any = None
        self._wrapped: set[type] = set()
        self._script_scales = self._is_busy = False

    def install(self) -> None:
        wrap(paddle.amp.AmpScaler, "scale", self._scale)
        wrap(paddle.Tensor, "backward", self._backward)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            wrap(paddle.nn.utils, name, self._clip)

    def _scale(self, call: Any, scaler: Any, /, *arguments: Any, **options: Any) -> Any:
        self._script_scales |= scaler is not self._scaler
        return call(scaler, *arguments, **options)

    def _backward(self, call: Any, loss: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._script_scales or self._is_busy:
            return call(loss, *arguments, **options)
        if self._scaler is None:
            scaler = paddle.amp.GradScaler(init_loss_scaling=_INITIAL_SCALE)
            self._scaler = dist.shard_scaler(scaler) if loss.is_dist() else scaler
        for kind in set(map(type, self._optimizers)) - self._wrapped:
            self._wrapped.add(kind)
            wrap(kind, "step", self._step)
            wrap(kind, "minimize", self._step)
        self._is_busy = True
        try:
            return call(self._scaler.scale(loss), *arguments, **options)
        finally:
            self._is_busy = False

    def _clip(self, call: Any, parameters: Any, *arguments: Any, **options: Any) -> Any:
        clipped = [parameters] if paddle.is_tensor(parameters) else list(parameters)
        for optimizer in self._optimizers if self._scaler else ():
            is_clipped = not set(map(id, clipped)).isdisjoint(map(id, parameters_of(optimizer)))
            if is_clipped and not has_unscaled(self._scaler, optimizer):
                self._scaler.unscale_(optimizer)
        return call(clipped, *arguments, **options)

    def _step(self, call: Any, optimizer: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._is_busy:
            return call(optimizer, *arguments, **options)
        self._is_busy = True
        try:
            self._scaler.step(optimizer)
            return self._scaler.update()
        finally:
            self._is_busy = False
