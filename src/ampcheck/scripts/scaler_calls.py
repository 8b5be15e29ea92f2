"""Wraps the scaler's methods and the clipping functions, to learn how a script uses them."""

import inspect

import paddle

from ampcheck.paddle_internals.amp import has_unscaled
from ampcheck.paddle_internals.optimizers import inner_optimizer
from ampcheck.paddle_types import Function, Optimizer, Scaler
from ampcheck.scripts.state import ScaledLoss, ScriptState
from ampcheck.scripts.wrapping import users_line, wrap


class ScalerCalls:
    def __init__(self, state: ScriptState) -> None:
        self._state = state

    def install(self) -> None:
        base, scaler = paddle.amp.AmpScaler, paddle.amp.GradScaler
        wrap(base, "__init__", self._new_scaler)
        wrap(base, "scale", self._scale)
        wrap(base, "minimize", self._scaler_step)
        wrap(scaler, "step", self._scaler_step)
        wrap(scaler, "unscale_", self._unscale)
        wrap(scaler, "update", self._update)
        wrap(paddle.nn.utils, "clip_grad_norm_", self._clip)
        wrap(paddle.nn.utils, "clip_grad_value_", self._clip)

    def _new_scaler(
        self, call: Function, scaler: Scaler, *arguments: object, **options: object
    ) -> None:
        call(scaler, *arguments, **options)
        self._state.scaler_lines[id(scaler)] = users_line()

    def _scale(
        self, call: Function, scaler: Scaler, /, *arguments: object, **options: object
    ) -> object:
        was_on, scaled = scaler.is_enable(), call(scaler, *arguments, **options)
        if paddle.in_dynamic_mode():
            self._state.scaler = scaler
            self._state.scaled.append(
                ScaledLoss([*arguments, *options.values()][0], scaled, scaler)
            )
            for facts in self._state.open_facts():
                facts.scaler_gave_up |= was_on and not scaler.is_enable()
                facts.scalings += scaler.is_enable()
        return scaled

    def _clip(self, call: Function, /, *arguments: object, **options: object) -> object:
        scaled = [t for t in self._state.in_step() if t.facts and t.facts.scalings]
        if not scaled or has_unscaled(self._state.scaler):
            return call(*arguments, **options)
        _, limit, *_ = inspect.signature(call).bind(*arguments, **options).arguments.values()
        before = [training.gradient_sizes().sum() for training in scaled]
        result = call(*arguments, **options)
        for training, size in zip(scaled, before, strict=True):
            if training.facts and training.gradient_sizes().sum() < size:
                training.facts.scaled_clip = users_line(), float(limit)
        return result

    def _unscale(self, call: Function, scaler: Scaler, optimizer: Optimizer) -> object:
        for training in self._state.in_step() if scaler.is_enable() else ():
            if not training.notes.run.has("unscale"):
                training.add_feature("unscale")
                self._state.save_notes(training)
        return call(scaler, optimizer)

    def _scaler_step(
        self, call: Function, scaler: Scaler, /, *arguments: object, **options: object
    ) -> object:
        state = self._state
        optimizer = arguments[0] if arguments else options["optimizer"]
        if "step" in state.running or id(inner_optimizer(optimizer)) not in state.optimizers:
            return call(scaler, *arguments, **options)  # the inner optimizer's step is seen
        state.scaler, minimizes = scaler, call.__name__ == "minimize"
        with state.stepping(optimizer, through_scaler=True) as facts:
            facts.minimizes = minimizes
            facts.update_lines += [facts.line] * (minimizes and scaler.is_enable())
            return call(scaler, *arguments, **options)

    def _update(self, call: Function, scaler: Scaler) -> object:
        for training in self._state.stepped[-1:] if scaler.is_enable() else ():
            if training.observer.scaler is scaler:
                training.steps[-1].update_lines.append(users_line())
        return call(scaler)
