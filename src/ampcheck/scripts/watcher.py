"""Wraps Paddle's layers, passes and optimizers, to learn what a script makes and when it trains."""

import contextlib
import functools
import inspect
import itertools

import paddle
from paddle import nn

from ampcheck.paddle_internals import fleet
from ampcheck.paddle_internals.amp import wrap_auto_cast
from ampcheck.paddle_internals.optimizers import inner_optimizer
from ampcheck.paddle_types import Function, Layer, Optimizer, PaddleObject
from ampcheck.record.reading import current_scale
from ampcheck.scripts import fingerprints
from ampcheck.scripts.amp_off import cast_to_fp32
from ampcheck.scripts.averages import Averages
from ampcheck.scripts.input_log import InputLog
from ampcheck.scripts.orders import ScriptOrders
from ampcheck.scripts.scaler_calls import ScalerCalls
from ampcheck.scripts.state import ScriptState, Stop
from ampcheck.scripts.static_calls import StaticCalls
from ampcheck.scripts.wrapping import users_line, wrap, wrapped


class Watcher:
    def __init__(self, orders: ScriptOrders, log: InputLog, stop: Stop, on_step: Function) -> None:
        self._state = ScriptState(orders, log, stop, on_step)
        self._serials = itertools.count()
        self.finish = self._state.finish

    def install(self) -> None:
        state = self._state
        wrap(nn.Layer, "__init__", self._new_layer)
        wrap(nn.Layer, "__setstate__", self._new_layer)
        wrap(nn.Layer, "__call__", self._forward)
        wrap(fleet.pipeline_layer(), "forward", self._forward)  # fleet never uses its __call__
        wrap(paddle.Tensor, "backward", self._backward)
        wrap(paddle.autograd, "backward", self._backward)
        ScalerCalls(state).install()
        StaticCalls(state).install()
        fleet.watch(functools.partial(wrapped, self._step), self._before_sharding)
        state.batches.install()
        if not state.orders.is_rerun or state.orders.audit:
            state.guard.install()
            Averages(lambda: [] if state.running else state.active()).install()
        wrap_auto_cast(functools.partial(wrapped, self._auto_cast))
        base = paddle.optimizer.Optimizer
        base.__init_subclass__ = classmethod(lambda kind, **_: self._watch_optimizers(kind))
        self._watch_optimizers(base)
        state.begin_audit_if_due()

    def _watch_optimizers(self, kind: PaddleObject) -> None:
        replacements: dict[str, Function] = dict.fromkeys(("step", "minimize"), self._step)
        replacements |= {"__init__": self._new_optimizer, "state_dict": self._optimizer_state}
        for name in replacements.keys() & vars(kind).keys():
            wrap(kind, name, replacements[name])
        for subclass in kind.__subclasses__():
            self._watch_optimizers(subclass)

    def _new_layer(
        self, call: Function, layer: Layer, *arguments: object, **options: object
    ) -> None:
        call(layer, *arguments, **options)
        self._state.layers[next(self._serials)] = layer

    def _new_optimizer(
        self, call: Function, optimizer: Optimizer, *arguments: object, **options: object
    ) -> None:
        call(optimizer, *arguments, **options)
        inner = inner_optimizer(optimizer)
        self._state.optimizers.pop(id(optimizer), None)  # a wrapper may be an Optimizer itself
        self._state.optimizers[id(inner)] = inner

    def _before_sharding(self) -> None:
        """Sharding makes its buffers in the weights' dtype, so a later cast would be too late."""
        if self._state.orders.forces_fp32:
            cast_to_fp32(list(self._state.layers.values()))

    def _auto_cast(
        self, call: Function, enable: bool = True, *arguments: object, **options: object
    ) -> object:
        if enable and not self._state.running:
            self._state.auto_cast_line = users_line()
        return call(enable, *arguments, **options)

    def _forward(
        self, call: Function, layer: Layer, /, *arguments: object, **options: object
    ) -> object:
        state = self._state
        if state.running or not paddle.in_dynamic_mode():
            return call(layer, *arguments, **options)
        if not paddle.is_grad_enabled():
            state.guard.see_forward(layer, [])
            return call(layer, *arguments, **options)
        inputs = list(fingerprints.tensors_in([arguments, options]))
        if layer.parameters():
            trainings = [state.begin_step(optimizer) for optimizer in state.optimizers_of(layer)]
            state.guard.see_forward(layer, [training.notes for training in trainings])
        else:  # a loss layer, whose inputs include the labels
            trainings = state.in_step() if not all(x.stop_gradient for x in inputs) else []
        for training in trainings:
            training.see_forward(layer, inputs)
        with state.within("forward"), state.batches.same_masks():
            before = fingerprints.random_state()
            output = call(layer, *arguments, **options)
            if (after := fingerprints.random_state()) != before:
                for facts in state.open_facts():
                    facts.draws, facts.random_state = True, after
        return output

    def _backward(self, call: Function, /, *arguments: object, **options: object) -> object:
        state = self._state
        if state.is_past_forward() or not paddle.in_dynamic_mode():
            return call(*arguments, **options)
        state.guard.see_backward()
        start, *rest = inspect.signature(call).bind(*arguments, **options).arguments.values()
        has_gradient = bool(list(fingerprints.tensors_in(rest)))
        loss = None if has_gradient else next(fingerprints.tensors_in(start), None)
        pending = *state.scaled, *state.scaled_earlier
        known = next((entry for entry in pending if entry.scaled is loss), None)
        is_plain = not known and any(entry.plain is loss for entry in state.scaled)
        # A script may compute further with a scaled loss before the backward pass.
        is_scaled = bool(known or state.scaled) and not is_plain and state.scaler.is_enable()
        rest = [entry for entry in state.scaled if entry is not known]
        state.scaled = rest if known else rest[1:]
        trainings = [training for training in state.in_step() if not training.is_frozen()]
        line = users_line()
        for training in trainings:
            training.before_backward(line, is_scaled, known and known.scaler)
            if training.facts and loss is not None and not is_scaled:
                training.facts.unscaled_line = line
        with state.within("backward"):
            result = call(*arguments, **options)
        scale = current_scale(state.scaler) if is_scaled and not known else 1.0
        for training in trainings:
            training.after_backward(known.plain if known else loss, scale, is_scaled)
        return result

    def _step(
        self, call: Function, optimizer: Optimizer, /, *arguments: object, **options: object
    ) -> object:
        state = self._state
        if "state" in state.running:
            state.training_of(inner_optimizer(optimizer)).notes.peek_line = users_line()
        if state.is_past_forward() or not paddle.in_dynamic_mode():
            return call(optimizer, *arguments, **options)
        with state.stepping(optimizer, through_scaler=False):
            return call(optimizer, *arguments, **options)

    def _optimizer_state(self, call: Function, /, *arguments: object, **options: object) -> object:
        with contextlib.ExitStack() as stack:
            for training in self._state.trainings.values():
                stack.enter_context(training.observer.paused())
            stack.enter_context(self._state.within("state"))
            return call(*arguments, **options)
