"""The state of a running script: its layers and optimizers, and the steps that they have taken."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import paddle.distributed as dist

from ampcheck import codec
from ampcheck.launch import heartbeat
from ampcheck.paddle_internals.amp import awaits_update, has_unscaled
from ampcheck.paddle_internals.optimizers import inner_optimizer
from ampcheck.paddle_internals.tensors import gradient_of, local_part
from ampcheck.paddle_types import Function, Layer, Optimizer, Scaler, Tensor
from ampcheck.running.op_audit import auditing
from ampcheck.scripts.batches import Batches
from ampcheck.scripts.input_log import InputLog
from ampcheck.scripts.loss_guard import LossGuard
from ampcheck.scripts.networks import holds_any, parameters_of
from ampcheck.scripts.notes import StepFacts
from ampcheck.scripts.orders import EARLY_NOTES, ScriptOrders
from ampcheck.scripts.reference_steps import ReferenceSteps
from ampcheck.scripts.static_training import StaticTraining
from ampcheck.scripts.training import Training, TrainingRecord
from ampcheck.scripts.wrapping import users_line

Activity = Literal["forward", "backward", "step", "probe", "state", "static"]
Stop = Callable[[list[TrainingRecord]], None]
"""Ends the script at once, and returns the records to the command."""


class ScaledLoss(NamedTuple):
    plain: Tensor
    scaled: Tensor
    scaler: Scaler


class ScriptState:
    def __init__(self, orders: ScriptOrders, log: InputLog, stop: Stop, on_step: Function) -> None:
        self.orders, self._stop, self._on_step = orders, stop, on_step
        self.batches = Batches(log, self.is_past_forward)
        self.guard = LossGuard(lambda: bool(self.running), self._count_dropped_loss)
        self.reference_steps = ReferenceSteps(orders)
        self.layers: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        """By id. One that the script has discarded holds no parameter, and is not followed."""
        self.trainings: dict[int, Training] = {}
        self.static: dict[int, StaticTraining] = {}
        self.stepped: list[Training] = []
        """The trainings that have stepped, the most recent last."""
        self.running: set[Activity] = set()
        self.scaler: Scaler = None
        """The scaler that the script used last."""
        self.scaler_lines: dict[int, str] = {}
        """The line that made each scaler, by id."""
        self.scaled: list[ScaledLoss] = []
        """The losses that await their backward pass."""
        self.scaled_earlier: list[ScaledLoss] = []
        """Those that were left at the last step. They may belong to another optimizer."""
        self.auto_cast_line = ""
        self.steps = self._dropped_since_step = 0
        self._audit = contextlib.ExitStack()

    @property
    def steps_left(self) -> int:
        return self.orders.steps - self.steps

    @property
    def next_number(self) -> int:
        return len(self.trainings) + len(self.static)

    def is_past_forward(self) -> bool:
        """Return whether any wrapped call other than a forward pass is running."""
        return bool(self.running - {"forward"})

    @contextlib.contextmanager
    def within(self, activity: Activity) -> Iterator[None]:
        outer, self.running = self.running, self.running | {activity}
        try:
            yield
        finally:
            self.running = outer

    def optimizers_of(self, layer: Layer) -> list[Optimizer]:
        """Return the optimizers that hold any of the layer's parameters."""
        ids = [key for key, own in self.optimizers.items() if holds_any(layer, parameters_of(own))]
        if not self.trainings.keys() >= set(ids):
            gc.collect()  # a discarded optimizer has reference cycles, and must go in every run
        return [self.optimizers[key] for key in ids if key in self.optimizers]

    def training_of(self, optimizer: Optimizer) -> Training:
        if id(optimizer) not in self.trainings:
            layers = [*self.layers.values()]
            self.trainings[id(optimizer)] = Training(
                self.next_number, optimizer, layers, self.orders, self.reference_steps
            )
        return self.trainings[id(optimizer)]

    def begin_step(self, optimizer: Optimizer) -> Training:
        """Return the optimizer's training, with a step begun unless one is open."""
        if (training := self.training_of(optimizer)).facts is None:
            training.begin(self.steps_left)
        return training

    def in_step(self) -> list[Training]:
        return [training for training in self.trainings.values() if training.facts]

    def active(self) -> list[Training]:
        """Return the training that stepped last, and those that take turns with it."""
        others = [number for last in self.stepped[-1:] for number in last.notes.alternates_with]
        return [t for t in self.stepped[:-1] if t.notes.number in others] + self.stepped[-1:]

    def open_facts(self) -> list[StepFacts]:
        return [training.facts for training in self.trainings.values() if training.facts]

    @contextlib.contextmanager
    def stepping(self, optimizer: Optimizer, through_scaler: bool) -> Iterator[StepFacts]:
        """Wrap the call that updates the weights, which ends the training's step."""
        training = self.training_of(inner_optimizer(optimizer))
        training.notes.began_late |= training.facts is None
        facts, earlier = self.begin_step(training.optimizer).facts, training.observer.scaler
        assert facts
        scaler = self.scaler if through_scaler or facts.scalings else None
        facts.line, facts.through_scaler = users_line(), through_scaler
        facts.position, facts.auto_cast_line = self.steps, self.auto_cast_line
        facts.unscales = scaler is not None and has_unscaled(scaler, optimizer)
        if scaler is not None and earlier not in (None, scaler) and scaler.is_enable():
            facts.new_scaler_line = self.scaler_lines.get(id(scaler), facts.line)
        if not training.steps:
            training.notes.left_out = self._left_out(training)
            self.save_notes(training)
        elif through_scaler and awaits_update(scaler, optimizer):
            training.notes.not_updated_line = facts.line
            self.save_notes(training)
        training.before_step(scaler)
        with self.within("step"):
            yield facts
        with self.within("probe"):
            training.after_step()
        for other in self.in_step():
            other.see_other_step()
        self._note_order(training)
        self.batches.is_between_steps = True
        self.auto_cast_line, self.scaled, self.scaled_earlier = "", [], self.scaled
        self.count_step()

    def count_step(self) -> None:
        self._on_step()
        self.steps, self._dropped_since_step = self.steps + 1, 0
        heartbeat()
        if self.steps_left <= 0:
            self._stop(self.finish())
        self.begin_audit_if_due()

    def begin_audit_if_due(self) -> None:
        if self.orders.audit and self.steps == self.orders.audit_after:
            self._audit.enter_context(auditing(self.orders.audit, self.layers.values))

    def save_notes(self, training: Training) -> None:
        """Save the notes now, since they may explain a crash, after which no record is returned."""
        if dist.get_rank() == 0 and not self.orders.is_rerun:
            training.describe()
            Path(self.orders.scratch, EARLY_NOTES).write_bytes(codec.encode(training.notes))

    def finish(self) -> list[TrainingRecord]:
        """Return a record for each optimizer that stepped."""
        self.guard.end_batch()
        self._audit.close()
        trainings: list[Training | StaticTraining] = [*self.trainings.values()]
        trainings += self.static.values()
        return [training.record() for training in trainings if training.steps]

    def _note_order(self, training: Training) -> None:
        if training in self.stepped:
            between = self.stepped[self.stepped.index(training) + 1 :]
            others = {*training.notes.alternates_with, *(other.notes.number for other in between)}
            training.notes.alternates_with = sorted(others)
            self.stepped.remove(training)
        self.stepped.append(training)

    def _count_dropped_loss(self) -> None:
        """Stop a loop that drops every batch, since it would never reach its last step."""
        self._dropped_since_step += 1
        for training in self.in_step():
            if training.notes.dropped_losses and not training.steps:
                self.save_notes(training)
        if self._dropped_since_step >= self.orders.steps:
            self._stop(self.finish())

    def _left_out(self, training: Training) -> list[str]:
        """Return the parameters that get gradients, and that no optimizer holds."""
        held = {id(weight) for opt in self.optimizers.values() for weight in parameters_of(opt)}
        return [
            name
            for name, tensor in training.networks.tensors.items()
            if id(tensor) not in held and not tensor.stop_gradient
            if local_part(gradient_of(tensor)) is not None
        ]
