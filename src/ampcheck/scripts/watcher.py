"""Wraps Paddle's public entry points, to learn what a script makes and when it trains."""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck import codec, thresholds
from ampcheck.launch import heartbeat
from ampcheck.paddle_internals import fleet
from ampcheck.paddle_internals.amp import awaits_update, has_unscaled, wrap_auto_cast
from ampcheck.paddle_internals.optimizers import inner_optimizer, keep_parameter_groups
from ampcheck.paddle_internals.static import is_training, set_mode, static_parts
from ampcheck.paddle_internals.tensors import gradient_of, local_part
from ampcheck.record.reading import current_scale
from ampcheck.running.op_audit import auditing
from ampcheck.scripts import fingerprints, static_training
from ampcheck.scripts.amp_off import cast_to_fp32
from ampcheck.scripts.averages import Averages
from ampcheck.scripts.batches import Batches
from ampcheck.scripts.input_log import InputLog
from ampcheck.scripts.loss_guard import LossGuard
from ampcheck.scripts.networks import holds_any, parameters_of
from ampcheck.scripts.notes import StepFacts
from ampcheck.scripts.orders import EARLY_NOTES, ScriptOrders
from ampcheck.scripts.reference_steps import ReferenceSteps
from ampcheck.scripts.static_training import StaticTraining
from ampcheck.scripts.training import Training, TrainingRecord
from ampcheck.scripts.wrapping import users_line, wrap, wrapped


class Watcher:
    """A method that takes `call` replaces a function of Paddle's. `call` is that function."""

    def __init__(
        self, orders: ScriptOrders, log: InputLog, stop: Callable[[list[TrainingRecord]], None]
    ) -> None:
        """`stop` ends the script where it stands, and returns the records to the command."""
        self._orders, self._stop = orders, stop
        self._batches = Batches(log, lambda: bool(self._inside - {"forward"}))
        self._guard = LossGuard(lambda: bool(self._inside), self._count_dropped_loss)
        self._reference_steps = ReferenceSteps(orders)
        self._layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._serials = itertools.count()
        self._optimizers: dict[int, Any] = {}
        self._trainings: dict[int, Training] = {}
        self._static: dict[int, StaticTraining] = {}
        self._inside: set[str] = set()
        """The wrapped calls that are running, such as "forward" and "step"."""
        self._scaler: Any = None
        self._scaler_lines: dict[int, str] = {}
        self._scaled: list[tuple[Any, Any]] = []
        """The losses that await their backward pass, each with its scaled form."""
        self._auto_cast_line = ""
        self._stepped: list[Training] = []
        """The trainings that have stepped, the most recent last."""
        self._steps = self._dropped_since_step = 0
        self._audit = contextlib.ExitStack()

    def install(self) -> None:
        scaler, utils = paddle.amp.GradScaler, paddle.nn.utils
        for owner, name, replacement in (
            (nn.Layer, "__init__", self._new_layer),
            (nn.Layer, "__setstate__", self._new_layer),
            (nn.Layer, "__call__", self._forward),
            (paddle.Tensor, "backward", self._backward),
            (paddle.autograd, "backward", self._backward),
            (paddle.amp.AmpScaler, "__init__", self._new_scaler),
            (paddle.amp.AmpScaler, "scale", self._scale),
            (paddle.amp.AmpScaler, "minimize", self._scaler_step),
            (scaler, "step", self._scaler_step),
            (scaler, "unscale_", self._unscale),
            (scaler, "update", self._update),
            (utils, "clip_grad_norm_", self._clip),
            (utils, "clip_grad_value_", self._clip),
            (fleet.pipeline_layer(), "forward", self._forward),  # fleet never uses its __call__
            (dist.DistModel, "__init__", self._new_static_model),
            (dist.DistModel, "__call__", self._static_step),
            *((dist.DistModel, mode, self._static_mode) for mode in ("train", "eval", "predict")),
            (dist.DistModel, "state_dict", self._static_state),
            (dist.DistModel, "set_state_dict", self._static_state),
        ):
            wrap(owner, name, replacement)
        fleet.watch(functools.partial(wrapped, self._step), self._before_sharding)
        self._batches.install()
        if not self._orders.is_rerun or self._orders.audit:
            self._guard.install()
            Averages(lambda: [] if self._inside else self._stepped).install()
        wrap_auto_cast(functools.partial(wrapped, self._auto_cast))
        base = paddle.optimizer.Optimizer
        base.__init_subclass__ = classmethod(lambda kind, **_: self._watch_optimizers(kind))
        self._watch_optimizers(base)
        self._begin_audit()

    def finish(self) -> list[TrainingRecord]:
        """Return a record for each optimizer that stepped."""
        self._guard.end_batch()
        self._audit.close()
        trainings: list[Training | StaticTraining] = [*self._trainings.values()]
        trainings += self._static.values()
        return [training.record() for training in trainings if training.steps]

    def _watch_optimizers(self, kind: Any) -> None:
        replacements = {"__init__": self._new_optimizer, "state_dict": self._optimizer_state}
        replacements |= dict.fromkeys(("step", "minimize"), self._step)
        for name in replacements.keys() & vars(kind).keys():
            wrap(kind, name, replacements[name])
        for subclass in kind.__subclasses__():
            self._watch_optimizers(subclass)

    def _new_layer(self, call: Any, layer: Any, *arguments: Any, **options: Any) -> None:
        call(layer, *arguments, **options)
        self._layers[next(self._serials)] = layer

    def _new_optimizer(self, call: Any, optimizer: Any, *arguments: Any, **options: Any) -> None:
        call(optimizer, *arguments, **options)
        inner = inner_optimizer(optimizer)
        self._optimizers.pop(id(optimizer), None)  # a wrapper may be an Optimizer itself
        self._optimizers[id(inner)] = inner

    def _before_sharding(self) -> None:
        """Sharding makes its buffers in the weights' dtype, so a later cast would be too late."""
        if self._orders.forces_fp32:
            cast_to_fp32(list(self._layers.values()))

    def _new_scaler(self, call: Any, scaler: Any, *arguments: Any, **options: Any) -> None:
        call(scaler, *arguments, **options)
        self._scaler_lines[id(scaler)] = users_line()

    def _auto_cast(self, call: Any, enable: bool = True, *arguments: Any, **options: Any) -> Any:
        if enable and not self._inside:
            self._auto_cast_line = users_line()
        return call(enable, *arguments, **options)

    def _forward(self, call: Any, layer: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._inside or not paddle.in_dynamic_mode():
            return call(layer, *arguments, **options)
        if not paddle.is_grad_enabled():
            self._guard.see_forward(layer, [])
            return call(layer, *arguments, **options)
        inputs = list(fingerprints.tensors_in([arguments, options]))
        if layer.parameters():
            trained = [o for o in self._optimizers.values() if holds_any(layer, parameters_of(o))]
            trainings = [self._begun(optimizer) for optimizer in trained]
            self._guard.see_forward(layer, [training.notes for training in trainings])
        else:  # a loss layer, whose inputs include the labels
            trainings = self._in_step() if not all(x.stop_gradient for x in inputs) else []
        for training in trainings:
            training.see_forward(layer, inputs)
        with self._within("forward"), self._batches.same_masks():
            before = fingerprints.random_state()
            output = call(layer, *arguments, **options)
            if (after := fingerprints.random_state()) != before:
                for facts in self._open_facts():
                    facts.draws, facts.random_state = True, after
        return output

    def _scale(self, call: Any, scaler: Any, /, *arguments: Any, **options: Any) -> Any:
        was_on, scaled = scaler.is_enable(), call(scaler, *arguments, **options)
        if paddle.in_dynamic_mode():
            self._scaler = scaler
            self._scaled.append(([*arguments, *options.values()][0], scaled))
            for facts in self._open_facts():
                facts.scaler_gave_up |= was_on and not scaler.is_enable()
                facts.scalings += scaler.is_enable()
        return scaled

    def _backward(self, call: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._inside - {"forward"} or not paddle.in_dynamic_mode():
            return call(*arguments, **options)
        self._guard.see_backward()
        start, *rest = inspect.signature(call).bind(*arguments, **options).arguments.values()
        has_gradient = bool(list(fingerprints.tensors_in(rest)))
        loss = None if has_gradient else next(fingerprints.tensors_in(start), None)
        plain = next((plain for plain, scaled in self._scaled if scaled is loss), None)
        is_dropped = plain is None and any(unscaled is loss for unscaled, _ in self._scaled)
        has_scaler = self._scaler is not None and self._scaler.is_enable()
        is_scaled = has_scaler and bool(self._scaled) and not is_dropped
        self._scaled = (
            [pair for pair in self._scaled if pair[1] is not loss]
            if plain is not None
            else self._scaled[1:]
        )
        trainings = [training for training in self._in_step() if not training.is_frozen()]
        line = users_line()
        for training in trainings:
            training.before_backward(line, is_scaled)
            if training.facts and loss is not None and not is_scaled:
                training.facts.unscaled_line = line
        with self._within("backward"):
            result = call(*arguments, **options)
        scale = current_scale(self._scaler) if is_scaled and plain is None else 1.0
        for training in trainings:
            training.after_backward(loss if plain is None else plain, scale, is_scaled)
        return result

    def _clip(self, call: Any, /, *arguments: Any, **options: Any) -> Any:
        scaled = [t for t in self._in_step() if t.facts and t.facts.scalings]
        if not scaled or has_unscaled(self._scaler):
            return call(*arguments, **options)
        _, limit, *_ = inspect.signature(call).bind(*arguments, **options).arguments.values()
        before = [training.gradient_sizes().sum() for training in scaled]
        result = call(*arguments, **options)
        for training, size in zip(scaled, before, strict=True):
            has_shrunk = training.gradient_sizes().sum() < thresholds.CLIP_SHRINK_SHARE * size
            if training.facts and has_shrunk:
                training.facts.scaled_clip = users_line(), float(limit)
        return result

    def _unscale(self, call: Any, scaler: Any, optimizer: Any) -> Any:
        for training in self._in_step() if scaler.is_enable() else ():
            if not training.notes.run.has("unscale"):
                training.add_feature("unscale")
                self._save_notes(training)
        return call(scaler, optimizer)

    def _scaler_step(self, call: Any, scaler: Any, /, *arguments: Any, **options: Any) -> Any:
        optimizer = arguments[0] if arguments else options["optimizer"]
        if "step" in self._inside or id(inner_optimizer(optimizer)) not in self._optimizers:
            return call(scaler, *arguments, **options)  # `_step` sees the inner optimizer's step
        self._scaler, minimizes = scaler, call.__name__ == "minimize"
        with self._stepping(optimizer, through_scaler=True) as facts:
            facts.minimizes = minimizes
            facts.update_lines += [facts.line] * (minimizes and scaler.is_enable())
            return call(scaler, *arguments, **options)

    def _step(self, call: Any, optimizer: Any, /, *arguments: Any, **options: Any) -> Any:
        if "state" in self._inside:
            self._training(inner_optimizer(optimizer)).notes.peek_line = users_line()
        if self._inside - {"forward"} or not paddle.in_dynamic_mode():
            return call(optimizer, *arguments, **options)
        with self._stepping(optimizer, through_scaler=False):
            return call(optimizer, *arguments, **options)

    def _optimizer_state(self, call: Any, /, *arguments: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for training in self._trainings.values():
                stack.enter_context(training.observer.paused())
            stack.enter_context(self._within("state"))
            return call(*arguments, **options)

    def _update(self, call: Any, scaler: Any) -> Any:
        for training in self._stepped[-1:] if scaler.is_enable() else ():
            if training.observer.scaler is scaler:
                training.steps[-1].update_lines.append(users_line())
        return call(scaler)

    def _new_static_model(self, call: Any, /, *arguments: Any, **options: Any) -> None:
        given = inspect.signature(call).bind(*arguments, **options).arguments
        if given.get("optimizer"):
            keep_parameter_groups(given["optimizer"])
        call(*arguments, **options)

    def _static_mode(self, call: Any, model: Any) -> None:
        """`train`, `eval` and `predict` compile a program, unless this is a rerun."""
        if self._orders.is_rerun:
            set_mode(model, call.__name__)
            return
        with self._within("static"), contextlib.ExitStack() as stack:
            has_optimizer = static_parts(model)[2] is not None
            if call.__name__ == "train" and has_optimizer and id(model) not in self._static:
                number, layers = len(self._trainings) + len(self._static), [*self._layers.values()]
                training = StaticTraining(number, model, layers, self._reference_steps)
                self._static[id(model)] = training
                stack.enter_context(training.compiling())
            call(model)

    def _static_state(self, call: Any, model: Any, /, *arguments: Any, **options: Any) -> Any:
        """A rerun has no program to save or load. It gets its weights from the first run."""
        if not self._orders.is_rerun:
            return call(model, *arguments, **options)
        network = static_parts(model)[0]
        return network.state_dict() if call.__name__ == "state_dict" else None

    def _static_step(self, call: Any, model: Any, /, *inputs: Any) -> Any:
        if self._orders.is_rerun:
            return self._static_step_in_dygraph(model, inputs)
        training = self._static.get(id(model)) if is_training(model) else None
        with self._within("static"), contextlib.ExitStack() as stack:
            if training:
                facts, left = StepFacts(users_line(), self._steps), self._orders.steps - self._steps
                stack.enter_context(training.stepping(facts, inputs, left))
            result = call(model, *inputs)
        if training:
            self._count_step()
        return result

    def _static_step_in_dygraph(self, model: Any, inputs: Any) -> Any:
        if not is_training(model):
            with paddle.no_grad():
                return static_training.as_fetched(static_training.run_in_dygraph(model, inputs))
        network, _, optimizer = static_parts(model)
        facts = self._begun(inner_optimizer(optimizer)).facts
        assert facts
        facts.batch = static_training.batch_of(inputs)
        with self._within("forward"):
            loss = static_training.run_in_dygraph(model, inputs)
        loss.backward()
        with self._stepping(optimizer, through_scaler=False):
            network.clear_gradients(set_to_zero=False)  # each step gets the first run's weights
        return static_training.as_fetched(loss)

    @contextlib.contextmanager
    def _stepping(self, optimizer: Any, through_scaler: bool) -> Iterator[StepFacts]:
        training = self._training(inner_optimizer(optimizer))
        if training.facts is None:
            training.notes.began_late = True
            self._begun(training.optimizer)
        facts, earlier = training.facts, training.observer.scaler
        assert facts
        scaler = self._scaler if through_scaler or facts.scalings else None
        facts.line, facts.through_scaler = users_line(), through_scaler
        facts.position, facts.auto_cast_line = self._steps, self._auto_cast_line
        facts.unscales = scaler is not None and has_unscaled(scaler, optimizer)
        if scaler is not None and earlier not in (None, scaler) and scaler.is_enable():
            facts.new_scaler_line = self._scaler_lines.get(id(scaler), facts.line)
        if not training.steps:
            training.notes.left_out = self._left_out(training)
            self._save_notes(training)
        elif through_scaler and awaits_update(scaler, optimizer):
            training.notes.not_updated_line = facts.line
            self._save_notes(training)
        training.before_step(scaler)
        with self._within("step"):
            yield facts
        with self._within("probe"):
            training.after_step()
        for other in self._in_step():
            other.see_other_step()
        self._note_order(training)
        self._batches.is_between_steps = True
        self._auto_cast_line, self._scaled = "", []
        self._count_step()

    def _note_order(self, training: Training) -> None:
        if training in self._stepped:
            between = self._stepped[self._stepped.index(training) + 1 :]
            others = {*training.notes.alternates_with, *(other.notes.number for other in between)}
            training.notes.alternates_with = sorted(others)
            self._stepped.remove(training)
        self._stepped.append(training)

    def _count_step(self) -> None:
        self._steps, self._dropped_since_step = self._steps + 1, 0
        heartbeat()
        if self._steps >= self._orders.steps:
            self._stop(self.finish())
        self._begin_audit()

    def _begin_audit(self) -> None:
        if self._orders.audit and self._steps == self._orders.audit_after:
            self._audit.enter_context(auditing(self._orders.audit, self._layers.values))

    def _count_dropped_loss(self) -> None:
        """A loop that drops every batch would never reach its last step, so it is stopped too."""
        self._dropped_since_step += 1
        for training in self._in_step():
            if training.notes.dropped_losses and not training.steps:
                self._save_notes(training)
        if self._dropped_since_step >= self._orders.steps:
            self._stop(self.finish())

    def _training(self, optimizer: Any) -> Training:
        if id(optimizer) not in self._trainings:
            number, layers = len(self._trainings) + len(self._static), [*self._layers.values()]
            training = Training(number, optimizer, layers, self._orders, self._reference_steps)
            self._trainings[id(optimizer)] = training
        return self._trainings[id(optimizer)]

    def _begun(self, optimizer: Any) -> Training:
        if (training := self._training(optimizer)).facts is None:
            training.begin(self._orders.steps - self._steps)
        return training

    def _in_step(self) -> list[Training]:
        return [training for training in self._trainings.values() if training.facts]

    def _open_facts(self) -> list[StepFacts]:
        return [training.facts for training in self._trainings.values() if training.facts]

    def _left_out(self, training: Training) -> list[str]:
        """Return the parameters that get gradients, and that no optimizer holds."""
        held = {id(weight) for opt in self._optimizers.values() for weight in parameters_of(opt)}
        return [
            name
            for name, tensor in training.networks.tensors.items()
            if id(tensor) not in held and not tensor.stop_gradient
            if local_part(gradient_of(tensor)) is not None
        ]

    def _save_notes(self, training: Training) -> None:
        """A rank that crashes returns no record, and the notes may show the cause."""
        if dist.get_rank() == 0 and not self._orders.is_rerun:
            training.describe()
            Path(self._orders.scratch, EARLY_NOTES).write_bytes(codec.encode(training.notes))

    @contextlib.contextmanager
    def _within(self, what: str) -> Iterator[None]:
        outer, self._inside = self._inside, self._inside | {what}
        try:
            yield
        finally:
            self._inside = outer
