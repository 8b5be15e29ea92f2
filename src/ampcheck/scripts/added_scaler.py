"""Gives a loss scaler to a script that has none, so that it can be tried in fp16."""

from unittest import mock

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer

from ampcheck.paddle_internals.amp import has_unscaled
from ampcheck.paddle_internals.fleet import hybrid_groups
from ampcheck.paddle_types import Optimizer, PaddleObject, Scaler, Tensor
from ampcheck.scripts.networks import parameters_of
from ampcheck.scripts.wrapping import wrap

_INITIAL_SCALE = 2.0**12
"""From Paddle's default of 2**16, a short run would spend many of its steps backing off."""


class AddedScaler:
    """A method that takes `call` replaces a function of Paddle's. `call` is that function."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        """`optimizers` grows as the script makes them."""
        self._optimizers = optimizers
        self._scaler: Scaler = None
        self._wrapped: set[type] = set()
        self._script_scales = self.is_busy = False

    def install(self) -> None:
        wrap(paddle.amp.AmpScaler, "scale", self._scale)
        wrap(paddle.Tensor, "backward", self._backward)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            wrap(paddle.nn.utils, name, self._clip)

    def _scale(
        self,
        call: PaddleObject,
        scaler: Scaler,
        /,
        *arguments: PaddleObject,
        **options: PaddleObject,
    ) -> PaddleObject:
        self._script_scales |= scaler is not self._scaler
        return call(scaler, *arguments, **options)

    def _backward(
        self, call: PaddleObject, loss: Tensor, /, *arguments: PaddleObject, **options: PaddleObject
    ) -> PaddleObject:
        if self._script_scales or self.is_busy:
            return call(loss, *arguments, **options)
        for kind in {HybridParallelOptimizer, *map(type, self._optimizers)} - self._wrapped:
            self._wrapped.add(kind)
            wrap(kind, "step", self._step)
            wrap(kind, "minimize", self._step)
        with mock.patch.object(self, "is_busy", True):
            self._scaler = self._scaler or _new_scaler(loss)
            return call(self._scaler.scale(loss), *arguments, **options)

    def _clip(
        self,
        call: PaddleObject,
        parameters: PaddleObject,
        *arguments: PaddleObject,
        **options: PaddleObject,
    ) -> PaddleObject:
        clipped = [parameters] if paddle.is_tensor(parameters) else list(parameters)
        for optimizer in self._optimizers if self._scaler else ():
            is_clipped = not set(map(id, clipped)).isdisjoint(map(id, parameters_of(optimizer)))
            if is_clipped and not has_unscaled(self._scaler, optimizer):
                self._scaler.unscale_(optimizer)
        return call(clipped, *arguments, **options)

    def _step(
        self,
        call: PaddleObject,
        optimizer: Optimizer,
        /,
        *arguments: PaddleObject,
        **options: PaddleObject,
    ) -> PaddleObject:
        if self.is_busy:
            return call(optimizer, *arguments, **options)
        with mock.patch.object(self, "is_busy", True):
            self._scaler.step(optimizer)
            return self._scaler.update()


def _new_scaler(loss: Tensor) -> Scaler:
    scaler = paddle.amp.GradScaler(init_loss_scaling=_INITIAL_SCALE)
    if loss.is_dist():
        return dist.shard_scaler(scaler)
    return fleet.distributed_scaler(scaler) if hybrid_groups() else scaler
