"""Follows one optimizer of a script, step by step, and drives the observer for it.

A step begins at the first forward pass that can give its parameters gradients. Its gradients are
recorded as the script hands them to the scaler or the optimizer. What the script did to them
before that is noted in `StepFacts`.
"""

import contextlib
import math
from dataclasses import asdict
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck import paddle_internals
from ampcheck.cases.orders import NoiseOrders
from ampcheck.paddle_internals import gradient_of, local_part, noting_missing
from ampcheck.record import reading
from ampcheck.record.noise import rounding_noise
from ampcheck.record.observer import Observer
from ampcheck.record.overflow import plant_overflow
from ampcheck.record.recorder import Recorder, dtype_name, layout_of
from ampcheck.record.trace import ParameterSpec, RankTrace, Setup
from ampcheck.scripts import fingerprints
from ampcheck.scripts.networks import Networks
from ampcheck.scripts.orders import OVERFLOW_STEP, Orders, StepFacts
from ampcheck.scripts.reference import WeightStore, widen
from ampcheck.thresholds import NOISE
from ampcheck.train.linear_probe import layers_that_gather_batch

_ELEMENTS_KEPT, _AT_LEAST_OF_EACH = 1 << 16, 256
_MOST_MICRO_BATCHES, _MOST_INPUTS = 8, 8
_STEPS_WITH_DTYPES, _STEPS_WITH_TENSORS = 2, 50
_PRODUCTS = {"matmul", "matmul_v2", "linear_v2", "conv2d"}


def new_recorder(parameters: int, is_hybrid: bool) -> Recorder:
    """Outside hybrid parallelism, a dense tensor is meant to be the same on every rank."""
    each = max(_AT_LEAST_OF_EACH, _ELEMENTS_KEPT // max(parameters, 1))
    return Recorder(each, 1 if is_hybrid else dist.get_world_size())


class Training:
    def __init__(
        self, number: int, optimizer: Any, layers: list[Any], orders: Orders, store: WeightStore
    ) -> None:
        self.number, self.optimizer, self._orders, self._store = number, optimizer, orders, store
        self.networks = Networks(optimizer, layers)
        is_hybrid = self.networks.is_hybrid
        if orders.mode != "script":
            widen(self.networks.roots)
        self.seen, self.setup = RankTrace(), Setup({})
        recorder = new_recorder(len(self.networks.unfrozen() or self.networks.held), is_hybrid)
        self.observer = Observer(
            self.networks, [optimizer], None, self.setup, self.seen, recorder, _is_meant_in_fp32
        )
        self.steps: list[StepFacts] = []
        self.facts: StepFacts | None = None
        """Those of the step under way."""
        self.notes: dict[str, Any] = {"is_hybrid": is_hybrid, "saved": 0, "norms": {}}
        self.notes["has_groups"] = len(paddle_internals.parameter_groups(optimizer)) > 1
        self._small: dict[str, Any] = {}
        self._during_step = contextlib.ExitStack()
        self._gradients = self._stepped_on = self._weights = np.zeros(0)
        self._has_own_gradients = self._has_seen_other_step = False
        self._losses = 0

    def begin(self) -> None:
        step, orders, tensors = len(self.steps), self._orders, self.networks.tensors
        self.facts = StepFacts()
        self._add_unfrozen()
        self._has_own_gradients = self._has_seen_other_step = False
        self._losses = 0
        is_script = orders.mode == "script"
        if is_script:
            self._store.is_needed |= self.describe()["dtype"] != "fp32"
            is_kept = self._store.is_needed or not step
            is_kept = is_kept and self.notes["saved"] == step < _STEPS_WITH_TENSORS
            is_kept = is_kept and self._store.save(self.number, step, tensors)
        else:
            # Every network gets its weights, since another's gradients may pass through it.
            is_kept = self._store.put_in(self.number, step, tensors)
            is_kept = is_kept and self.number in orders.half_dtypes
        self.notes["saved"] += is_kept
        records = step < _STEPS_WITH_TENSORS if is_script else is_kept
        self.observer.begin(step, records, is_script and step < _STEPS_WITH_DTYPES)
        if is_kept and orders.mode == "noisy":
            dtype = orders.half_dtypes[self.number]
            noise = orders.closer or NoiseOrders(dtype, NOISE[dtype])
            self._during_step.enter_context(
                rounding_noise(self.networks, noise, orders.seed + step, step)
            )

    def is_frozen(self) -> bool:
        """Whether no backward pass can reach it now, as a GAN's critic in the generator's step."""
        return bool(self.networks.held) and not self.networks.unfrozen()

    def see_forward(self, layer: Any, inputs: list[Any]) -> None:
        assert self.facts
        data = [fingerprints.excerpt(tensor) for tensor in inputs if tensor.stop_gradient]
        self.facts.batch = [*self.facts.batch, *data][:_MOST_INPUTS]
        if any(layer is own for own in self.networks.layers.values()):
            modal = [child for child in layer.sublayers(include_self=True) if _has_modes(child)]
            self.facts.is_eval = bool(modal) and not any(child.training for child in modal)

    def before_backward(self, line: str, plants: bool) -> None:
        assert self.facts
        self._add_unfrozen()
        facts, sizes = self.facts, self.gradient_sizes()
        if not sizes.any():
            if self._has_own_gradients:
                facts.lost_line = facts.backward_line
            elif self._has_seen_other_step:  # the passes so far were no micro-batches of this one
                facts.backwards, facts.unscaled_line = 0, ""
            facts.carried, self._has_own_gradients, self._has_seen_other_step = "", False, False
        elif not facts.backwards and self.steps:
            facts.carried = list(self._small)[int(np.flatnonzero(sizes)[0])]
        facts.backward_line, self.observer.micro_batch = line, facts.backwards
        if self._plants(plants) and not self._is_auto_parallel():
            self._plant_before_reduction()

    def after_backward(self, loss: Any, scale: float, plants: bool) -> None:
        assert self.facts
        if self._plants(plants) and self._is_auto_parallel():
            plant_overflow(self.networks.trained, self._specs(), 0)
        if loss is not None:
            role, step = f"loss{self._losses}", len(self.steps)
            self._losses += 1
            self.observer.recorder.add(role, f"{scale} {loss.shape}", step, loss)
        self.facts.backwards += 1
        self._gradients = self.gradient_sizes()
        self._has_own_gradients = bool(self._gradients.any())

    def see_other_step(self) -> None:
        """Gradients that another optimizer's loss left here are nobody's, as in a GAN."""
        self._has_own_gradients, self._has_seen_other_step = False, True

    def before_step(self, scaler: Any) -> None:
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
        if facts.is_edited and not facts.through_scaler and not facts.unscales:
            with np.errstate(all="ignore"):  # the script may divide by the scale itself
                shrunk = self._gradients.sum() / sizes.sum()
            facts.unscales = bool(shrunk > math.sqrt(self.observer.scale()) > 1)
        if not step:
            with noting_missing(self.seen.missing, "scales"):
                self.setup.scaler = reading.scaler_settings(scaler)
        if step:
            facts.moved_weights = fingerprints.differ(self._weight_sizes(), self._weights)
        if len(self.setup.parameters) < len(self.networks.trained):
            self.setup.parameters = self._specs() | self.setup.parameters
            self._record_state(step)
        # The optimizer ignores what gradient a frozen parameter has kept.
        self.observer.parameters = self.networks.unfrozen()
        self.observer.after_backward()
        self.seen.overflowed[-1] |= facts.unscales and not np.isfinite(self._gradients).all()
        self._note_partial_norms(step)

    def after_step(self) -> None:
        assert self.facts
        self.observer.end(is_cleared=False)
        self.seen.losses.append(None)
        self.steps.append(self.facts)
        self._record_state(len(self.steps))
        self._stepped_on, self._weights = self.gradient_sizes(), self._weight_sizes()
        if len(self.steps) == 1 and (frame := self.describe())["mastergrad"] and frame["dp"] > 1:
            gathering = layers_that_gather_batch(self.networks.layers)
            self.seen.probes.whole_batch.extend(gathering)
        is_first_of_many = len(self.steps) == 1 and 1 < self.facts.backwards <= _MOST_MICRO_BATCHES
        # Data parallelism and the later sharding stages move gradients before a hook sees them.
        is_plain = dist.get_world_size() == 1 or self._is_auto_parallel()
        if is_first_of_many and is_plain and self.describe()["zero"] < 2:
            self.observer.watch_micro_batches()
        self.facts = None

    def describe(self) -> dict[str, Any]:
        """In the words of a case, so that known bugs can be recognised."""
        trained, amp = self.networks.trained.values(), self.setup.amp
        halves = sorted({dtype_name(weight) for weight in trained} & {"fp16", "bf16"})
        layouts = [layout_of(weight) for weight in trained if weight.is_dist()]
        zero = paddle_internals.sharding_stage(self.optimizer)
        sizes = [axis.size for layout in layouts for axis in layout.axes if axis.placement != "R"]
        tp, pp = (
            1 if zero == 3 else max(sizes, default=1),
            len({layout.ranks for layout in layouts}) or 1,
        )
        return {
            "dtype": amp.dtype if amp.level or not halves else halves[0],
            "level": "O2" if halves else amp.level and "O1",
            "mastergrad": bool(halves) and any(map(paddle_internals.has_master_gradient, trained)),
            "dp": max(dist.get_world_size() // tp // pp, 1) if layouts else 1,
            **{"tp": tp, "pp": pp, "zero": zero},
        }

    def record(self) -> dict[str, Any]:
        script = {
            **self.notes,
            "number": self.number,
            "frame": self.describe(),
            "steps": [asdict(facts) for facts in self.steps],
            "is_dense": not self._is_auto_parallel(),
        }
        return {**vars(self.observer.record()), "script": script}

    def _record_state(self, step: int) -> None:
        if self._orders.mode == "script" and step <= _STEPS_WITH_TENSORS:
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

    def gradient_sizes(self) -> Any:
        return fingerprints.sizes_of(
            None if parameter.stop_gradient else gradient_of(parameter)
            for parameter in self._small.values()
        )

    def _weight_sizes(self) -> Any:
        return fingerprints.sizes_of(self._small.values())

    def _is_auto_parallel(self) -> bool:
        return any(weight.is_dist() for weight in self.networks.trained.values())

    def _specs(self) -> dict[str, ParameterSpec]:
        copies = self.observer.recorder.data_parallel
        return {
            name: ParameterSpec(
                list(layout_of(weight, data_parallel=copies).ranks),
                tp_dim=None,
                keeps_fp32=dtype_name(weight) == "fp32",
            )
            for name, weight in self.networks.trained.items()
        }

    def _plants(self, has_scaler: bool) -> bool:
        assert self.facts
        is_due = len(self.steps) == OVERFLOW_STEP and not self.facts.backwards
        if is_wanted := is_due and has_scaler and self._orders.plants_overflow:
            self.notes["planted"] = True
        return is_wanted

    def _plant_before_reduction(self) -> None:
        """After data parallelism's all-reduce, no real overflow is on one rank alone."""
        if dist.get_rank() == dist.get_world_size() - 1:
            for parameter in self._small.values():
                hook = parameter.register_hook(lambda gradient: gradient + math.inf)
                self._during_step.callback(hook.remove)

    def _note_partial_norms(self, step: int) -> None:
        """A clip needs whole norms, which no sample of partial sums can give."""
        limit = self.observer.recorder.sample_above or 0
        if not self.observer.records or not any(rule.clip for rule in self.setup.rules.values()):
            return
        for name, parameter in self.networks.trained.items():
            gradient: Any = gradient_of(parameter)
            if math.prod(parameter.shape) <= limit or local_part(gradient) is None:
                continue
            if gradient.is_dist() and any(axis.is_partial() for axis in gradient.placements):
                with paddle.no_grad():
                    copies = [dist.Replicate()] * len(gradient.placements)
                    whole: Any = dist.reshard(gradient.detach(), gradient.process_mesh, copies)
                self.notes["norms"].setdefault(name, {})[step] = fingerprints.norm_of(whole)


def _has_modes(layer: Any) -> bool:
    is_dropout = isinstance(layer, nn.Dropout | nn.Dropout2D | nn.Dropout3D) and layer.p > 0
    return bool(is_dropout) or "BatchNorm" in type(layer).__name__


def _is_meant_in_fp32(_layer: str) -> bool:
    return paddle_internals.amp_state()[0] == "O0" or bool(
        paddle_internals.black_list() & _PRODUCTS
    )
