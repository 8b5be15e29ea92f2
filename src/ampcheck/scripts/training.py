"""Follows one optimizer of a script, step by step, and drives the observer for it.

A step begins at the first forward pass that can give its parameters gradients. Its gradients are
recorded when the script hands them to the scaler or the optimizer. What the script did to them
before that is noted in `StepFacts`.
"""

import contextlib
import math
from dataclasses import dataclass, replace

import numpy as np
import paddle.distributed as dist
from paddle import nn

from ampcheck.cases.features import Word
from ampcheck.paddle_internals import fleet
from ampcheck.paddle_internals.amp import amp_state, black_list
from ampcheck.paddle_internals.lookup import noting_missing
from ampcheck.paddle_internals.tensors import gradient_of
from ampcheck.paddle_types import Layer, Optimizer, Scaler, Tensor
from ampcheck.record import reading
from ampcheck.record.fleet import FleetMesh, FleetRecorder
from ampcheck.record.halves import widened
from ampcheck.record.observer import Observer
from ampcheck.record.overflow import plant_overflow
from ampcheck.record.peaks import has_compiled_layer
from ampcheck.record.recorder import Recorder, dtype_name, layout_of
from ampcheck.record.trace import ParameterSpec, RankRecord, RankTrace, Setup
from ampcheck.scripts import fingerprints
from ampcheck.scripts.amp_off import cast_to_fp32
from ampcheck.scripts.describing import described, initial_run
from ampcheck.scripts.networks import Networks
from ampcheck.scripts.notes import StepFacts, TrainingNotes
from ampcheck.scripts.orders import OVERFLOW_STEP, UPDATE_STEPS, ScriptOrders
from ampcheck.scripts.reference_steps import ReferenceSteps
from ampcheck.train.linear_probe import layers_that_gather_batch

_SAMPLED_ELEMENTS, _LEAST_PER_PARAMETER = 1 << 16, 256
_MOST_MICRO_BATCHES, _MOST_INPUTS = 8, 8
_STEPS_WITH_DTYPES = 2
_PRODUCTS = {"matmul", "matmul_v2", "linear_v2", "conv2d"}


@dataclass
class TrainingRecord(RankRecord):
    notes: TrainingNotes


def sample_size(parameters: int) -> int:
    return max(_LEAST_PER_PARAMETER, _SAMPLED_ELEMENTS // max(parameters, 1))


def _new_recorder(networks: Networks) -> Recorder:
    """Make the recorder. Outside fleet, it expects a dense tensor to be equal on all ranks."""
    if mesh := networks.mesh:
        # Stages hold different numbers of parameters, and must sample a shared weight alike.
        count = len(networks.held) if mesh.stages == 1 else _SAMPLED_ELEMENTS
        return FleetRecorder(sample_size(count), mesh, networks.held)
    size = sample_size(len(networks.unfrozen() or networks.held))
    return Recorder(size, 1 if networks.is_hybrid else dist.get_world_size())


class Training:
    def __init__(
        self,
        number: int,
        optimizer: Optimizer,
        layers: list[Layer],
        orders: ScriptOrders,
        reference_steps: ReferenceSteps,
    ) -> None:
        self.optimizer, self._orders, self._reference_steps = optimizer, orders, reference_steps
        self.networks = Networks(optimizer, layers)
        if orders.forces_fp32:
            cast_to_fp32(self.networks.roots)
        self.seen, self.setup = RankTrace(), Setup({})
        self.seen.probes.copies = self.networks.copies()
        recorder = _new_recorder(self.networks)
        self.observer = Observer(
            self.networks, [optimizer], None, self.setup, self.seen, recorder, _is_meant_in_fp32
        )
        self.notes = TrainingNotes(
            number,
            initial_run(self.networks, optimizer),
            is_hybrid=self.networks.is_hybrid,
            unfollowed=self.networks.unfollowed,
        )
        self.steps = self.notes.steps
        self.facts: StepFacts | None = None
        """The facts of the current step, if one has begun."""
        self._small: dict[str, Tensor] = {}
        self._during_step = contextlib.ExitStack()
        self._gradients = self._stepped_on = self._weights = np.zeros(0)
        self._has_own_gradients = self._has_seen_other_step = False
        self._losses = 0
        self._scalers: list[Scaler] = []
        """Those that scaled the losses of the current gradients."""

    def add_feature(self, word: Word) -> None:
        self.notes.run = replace(self.notes.run, features=self.notes.run.features | {word})

    def begin(self, steps_left: int) -> None:
        """`steps_left` is how many more steps the whole script may take."""
        step, notes, is_first_run = len(self.steps), self.notes, not self._orders.is_rerun
        self.facts = StepFacts()
        self._add_unfrozen()
        self._has_own_gradients = self._has_seen_other_step = False
        self._losses = 0
        if is_first_run:
            self.describe()
            is_compared = self._reference_steps.save(notes, self.networks, steps_left)
            notes.is_compiled |= has_compiled_layer(self.networks.layers)
            if is_compared and not notes.is_compiled:
                pins, layers = self._reference_steps.pins, self.networks.layers
                saving = pins.saving_early(notes.number, self.seen.stepped, steps_left, layers)
                self._during_step.enter_context(saving)
        else:
            is_compared = self._reference_steps.restore(notes, self.networks, self._during_step)
        if is_compared:
            notes.compared_steps.append(step)
        records = is_compared or (is_first_run and step < UPDATE_STEPS)
        self.observer.begin(step, records, is_first_run and step < _STEPS_WITH_DTYPES)

    def is_frozen(self) -> bool:
        """Return whether all parameters are frozen, like a critic's in a GAN's generator step."""
        return bool(self.networks.held) and not self.networks.unfrozen()

    def see_forward(self, layer: Layer, inputs: list[Tensor]) -> None:
        assert self.facts
        data = [fingerprints.sample_of(tensor) for tensor in inputs if tensor.stop_gradient]
        self.facts.batch = [*self.facts.batch, *data][:_MOST_INPUTS]
        self.facts.has_split_input |= any(map(fingerprints.has_split_rows, inputs))
        if any(layer is own for own in self.networks.layers.values()):
            modal = [child for child in layer.sublayers(include_self=True) if _has_modes(child)]
            self.facts.is_eval = bool(modal) and not any(child.training for child in modal)

    def before_backward(self, line: str, is_scaled: bool, scaler: Scaler) -> None:
        """`scaler` is the one that scaled the loss, or None if that is not known."""
        assert self.facts
        self._add_unfrozen()
        facts, sizes = self.facts, self.gradient_sizes()
        if not sizes.any():
            self._scalers.clear()
            if self._has_own_gradients:
                facts.lost_line = facts.backward_line
            elif self._has_seen_other_step:  # the earlier passes served another optimizer
                facts.backwards, facts.unscaled_line = 0, ""
            facts.carried, self._has_own_gradients, self._has_seen_other_step = "", False, False
        elif not facts.backwards and self.steps:
            facts.carried = list(self._small)[int(np.flatnonzero(sizes)[0])]
        self._scalers += [scaler] if scaler and is_scaled else []
        facts.backward_line, self.observer.micro_batch = line, facts.backwards
        if self._plants_overflow(is_scaled) and not self._has_layouts():
            self._plant_before_reduction()

    def after_backward(self, loss: Tensor, scale: float, is_scaled: bool) -> None:
        assert self.facts
        if self._plants_overflow(is_scaled) and self._has_layouts():
            plant_overflow(self.networks.trained, self._specs(), 0)
        if loss is not None:
            role, step = f"loss{self._losses}", len(self.steps)
            self._losses += 1
            values = self.observer.recorder.add(role, f"{scale} {loss.shape}", step, loss)
            # A scale may have pushed a finite loss out of range.
            own = float(widened(values).sum()) if values is not None and scale == 1 else 0
            if not math.isfinite(own):
                self.facts.bad_loss = own
        self.facts.backwards += 1
        self._gradients = self.gradient_sizes()
        self._has_own_gradients = bool(self._gradients.any())

    def see_other_step(self) -> None:
        """Note that the gradients so far came from another optimizer's loss, as in a GAN."""
        self._has_own_gradients, self._has_seen_other_step = False, True

    def before_step(self, scaler: Scaler) -> None:
        assert self.facts
        self._add_unfrozen()
        facts, step, sizes = self.facts, len(self.steps), self.gradient_sizes()
        self._during_step.close()
        if facts.backwards:
            facts.is_edited = fingerprints.differ(sizes, self._gradients)
            facts.is_emptied = self._has_own_gradients and not sizes.any()
        else:
            facts.repeats = bool(sizes.any()) and not fingerprints.differ(sizes, self._stepped_on)
        self.observer.scaler = scaler
        if facts.through_scaler and self._scalers:
            facts.mixes_scalers = scaler not in self._scalers
        self._scalers.clear()
        if facts.is_edited and not facts.through_scaler and not facts.unscales:
            with np.errstate(all="ignore"):  # the script may divide by the scale itself
                shrunk = self._gradients.sum() / sizes.sum()
            facts.unscales = bool(shrunk > math.sqrt(self.observer.scale()) > 1)
        if not step:
            with noting_missing(self.seen.missing, "scales"):
                self.setup.scaler = reading.scaler_settings(scaler)
            weights = self.networks.trained.values()
            self.notes.scaler_misses_main_grad = fleet.misses_main_grad(scaler, weights)
        else:
            facts.moved_weights = fingerprints.differ(self._weight_sizes(), self._weights)
        if len(self.setup.parameters) < len(self.networks.trained):
            self.setup.parameters = self._specs() | self.setup.parameters
            self._record_state(step)
        if step > UPDATE_STEPS and self.observer.records and not self._orders.is_rerun:
            for name, weight in self.networks.trained.items():  # a regularizer's term needs them
                self.observer.recorder.add("weight", name, step, weight)
        # The optimizer ignores any gradient that a frozen parameter has kept.
        self.observer.parameters = self.networks.unfrozen()
        self.observer.after_backward()
        self.seen.overflowed[-1] |= facts.unscales and not np.isfinite(self._gradients).all()
        self._note_partial_norms(step)
        self.observer.records &= not self._orders.is_rerun  # only a reference's gradients are read

    def after_step(self) -> None:
        assert self.facts
        if self.networks.mesh:
            self._after_fleets_step(self.networks.mesh)
        self.observer.end(is_cleared=False)
        self.seen.losses.append(None)
        self.steps.append(self.facts)
        self._record_state(len(self.steps))
        self._stepped_on, self._weights = self.gradient_sizes(), self._weight_sizes()
        if len(self.steps) == 1:
            self._after_first_step(self.facts.backwards)
        self.facts = None

    def describe(self) -> None:
        """Update the layout and precision in `notes`."""
        self.notes.is_dense = not self._is_auto_parallel()
        self.notes.run = described(self.notes.run, self.networks, self.optimizer, self.setup.amp)

    def record(self) -> TrainingRecord:
        self.describe()
        return TrainingRecord(**vars(self.observer.record()), notes=self.notes)

    def _after_fleets_step(self, mesh: FleetMesh) -> None:
        """Note the parts of the step that ignored the other ranks."""
        sharding, scaler = mesh.sharding, self.observer.scaler
        is_split = sharding or mesh.stages * mesh.size("mp") > 1
        ignores_others = {
            "clip": is_split and fleet.clips_by_own_norm(self.optimizer),
            "scaler": is_split and scaler and fleet.skips_on_own_overflow(scaler),
            "reduction": sharding and not sharding.is_reduced and self.observer.has_stepped,
        }
        noted = self.notes.left_to_each_rank
        noted += [part for part, does in ignores_others.items() if does and part not in noted]
        if sharding:
            sharding.was_reduced = False

    def _after_first_step(self, micro_batches: int) -> None:
        self.describe()
        run = self.notes.run
        if run.mastergrad and run.dp > 1:
            self.seen.probes.whole_batch += layers_that_gather_batch(self.networks.layers)
        # DataParallel and the later sharding stages move gradients before a hook sees them.
        hooks_work = (dist.get_world_size() == 1 or self._is_auto_parallel()) and run.zero < 2
        if hooks_work and 1 < micro_batches <= _MOST_MICRO_BATCHES:
            self.observer.watch_micro_batches()

    def _record_state(self, step: int) -> None:
        if not self._orders.is_rerun and step <= UPDATE_STEPS:
            self.observer.parameters = self.networks.trained
            self.observer.record_state(step)

    def _add_unfrozen(self) -> None:
        """A script may unfreeze parameters at any time."""
        unfrozen, trained = self.networks.unfrozen(), self.networks.trained
        if not unfrozen.keys() <= trained.keys():
            trained |= unfrozen
            self._small = fingerprints.small_parameters(trained)
            self._gradients = self.gradient_sizes()
            self._weights = self._weight_sizes()

    def gradient_sizes(self) -> fingerprints.Sizes:
        return fingerprints.sizes_of(
            None if parameter.stop_gradient else gradient_of(parameter)
            for parameter in self._small.values()
        )

    def _weight_sizes(self) -> fingerprints.Sizes:
        return fingerprints.sizes_of(self._small.values())

    def _is_auto_parallel(self) -> bool:
        return any(weight.is_dist() for weight in self.networks.trained.values())

    def _has_layouts(self) -> bool:
        return self.networks.mesh is not None or self._is_auto_parallel()

    def _specs(self) -> dict[str, ParameterSpec]:
        copies, mesh = self.observer.recorder.data_parallel, self.networks.mesh
        return {
            name: ParameterSpec(
                list((mesh.layout("", {}) if mesh else layout_of(weight, None, copies)).ranks),
                tp_dim=None,
                keeps_fp32=dtype_name(weight) == "fp32",
            )
            for name, weight in self.networks.trained.items()
        }

    def _plants_overflow(self, has_scaler: bool) -> bool:
        assert self.facts
        is_due = len(self.steps) == OVERFLOW_STEP and not self.facts.backwards
        is_due &= "scaler" not in self.notes.left_to_each_rank  # the ranks would hang
        if is_wanted := is_due and has_scaler and self._orders.plants_overflow:
            self.notes.planted_overflow = True
        return is_wanted

    def _plant_before_reduction(self) -> None:
        """Plant it before DataParallel's all-reduce, after which a real one is on every rank."""
        if dist.get_rank() == dist.get_world_size() - 1:
            for parameter in self._small.values():
                hook = parameter.register_hook(lambda gradient: gradient + math.inf)
                self._during_step.callback(hook.remove)

    def _note_partial_norms(self, step: int) -> None:
        """Note whole norms for the clip's check. A sample of partial sums cannot give them."""
        if not self.observer.records or not any(rule.clip for rule in self.setup.rules.values()):
            return
        for name, parameter in self.networks.trained.items():
            if (norm := self.observer.recorder.partial_norm(name, parameter)) is not None:
                self.notes.partial_norms.setdefault(name, {})[step] = norm


def _has_modes(layer: Layer) -> bool:
    """Return whether the layer behaves differently in eval mode."""
    is_dropout = isinstance(layer, nn.Dropout | nn.Dropout2D | nn.Dropout3D) and layer.p > 0
    return bool(is_dropout) or "BatchNorm" in type(layer).__name__


def _is_meant_in_fp32(_layer: str) -> bool:
    return amp_state()[0] == "O0" or bool(black_list() & _PRODUCTS)
