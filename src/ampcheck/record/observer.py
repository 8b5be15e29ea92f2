"""Records any dygraph training: gradients, state, hyperparameters and the layers' dtypes.

The training loop calls `begin`, `after_backward` and `end` in each step, and `record_state`
between steps.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import paddle.distributed as dist

from ampcheck.paddle_internals.lookup import noting_missing
from ampcheck.paddle_internals.optimizers import (
    before_each_update,
    inner_optimizer,
    name_in_optimizer,
)
from ampcheck.paddle_internals.tensors import dense_gradient, gradient_of, local_part
from ampcheck.paddle_types import Array, Layer, Optimizer, Scaler, Tensor
from ampcheck.record import largest, reading
from ampcheck.record.layers import LayerWatcher
from ampcheck.record.peaks import watching_peaks
from ampcheck.record.recorder import Recorder, is_float, note_overflow
from ampcheck.record.trace import RankRecord, RankTrace, Setup
from ampcheck.record.traits import traits_of

STEPS_CHECKED_FOR_CLEARING = 2
"""Reading every gradient again is slow, so later steps are checked only if they were skipped."""


class Observer:
    def __init__(
        self,
        network: Layer,
        optimizers: Sequence[Optimizer],
        scaler: Scaler,
        setup: Setup,
        seen: RankTrace,
        recorder: Recorder,
        is_exempt: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`scaler` may be None. `is_exempt` names the layers that are meant to stay in fp32."""
        self.setup, self.seen, self.recorder, self.scaler = setup, seen, recorder, scaler
        self.network, self.parameters = network, dict(network.named_parameters())
        self.layers = dict(network.named_sublayers(include_self=True))
        self.optimizers = [inner_optimizer(outer) for outer in optimizers]
        self.step = self.micro_batch = 0
        self.records = True
        """Whether this step's tensors are kept."""
        self._is_exempt, self.has_stepped, self._is_paused = is_exempt, False, False
        self._watching = contextlib.ExitStack()
        self._names = {
            name_in_optimizer(parameter): name for name, parameter in self.parameters.items()
        }
        self._state_step: int | None = None
        self._largest: dict[str, Array] = {}
        """By parameter, the indices of the elements whose update is recorded in this step."""
        self._buffer_shapes: dict[str, list[int]] = {}
        setup.traits = traits_of(self.layers.values())
        with noting_missing(seen.missing, "rules"):
            setup.rules = reading.update_rules(self.optimizers, self.parameters)
        with noting_missing(seen.missing, "scales"):
            setup.scaler = reading.scaler_settings(scaler)
        for optimizer in self.optimizers:
            with noting_missing(seen.missing, "gradient"):
                before_each_update(optimizer, self._record_update)

    def watch_micro_batches(self) -> None:
        """Record each micro-batch's gradients. Call it before sharding, whose hooks free them."""
        for name, parameter in self.parameters.items():
            if not parameter.stop_gradient:
                parameter.register_hook(
                    functools.partial(self._record_micro_batch, name, parameter)
                )

    def begin(
        self, step: int, records: bool, dtypes: bool, outputs: bool = False, peaks: bool = True
    ) -> None:
        """Start a step. The flags ask for its tensors and its layers' dtypes, outputs and peaks."""
        self.step, self.records, self.has_stepped = step, records, False
        if dtypes or outputs:
            on_output = self._record_output if outputs else None
            watcher = LayerWatcher(self.setup, self.seen, step, self._is_exempt, on_output)
            self._watching.enter_context(watcher.watching(self.layers))
        if peaks and (self.setup.amp.dtype == "fp16" or (dtypes and not self.setup.amp.level)):
            with noting_missing(self.seen.missing, "amp"):
                self._watching.enter_context(
                    watching_peaks(self.layers, step, self.seen.probes.peaks)
                )

    def after_backward(self) -> None:
        """Record the gradients, which are complete and still scaled."""
        self.close()
        note_overflow(self.seen, self.step, self._raw_gradients(), dist.get_world_size())
        self.seen.scales.append(self.scale())
        self.seen.rates[self.step] = [float(optimizer.get_lr()) for optimizer in self.optimizers]

    def end(self, is_cleared: bool = True) -> None:
        """End a step, applied or skipped. Some loops clear gradients only in the next step."""
        self.seen.stepped.append(self.has_stepped)
        is_early = self.step - self.setup.first_step < STEPS_CHECKED_FOR_CLEARING
        if is_cleared and (is_early or not self.has_stepped):
            self.seen.uncleared += [(self.step, name) for name in self.nonzero_gradients()]

    def close(self) -> None:
        self._watching.close()

    def record_state(self, step: int) -> None:
        """Record the weights, buffers and optimizer state as they are before `step`."""
        for name, indices in self._largest.items():
            largest.record(self.recorder, name, step, indices, "new", self._state_of(name))
        self._state_step, self._largest = step, {}
        for name, parameter in self.parameters.items():
            if self.recorder.add("weight", name, step, parameter) is not None:
                with noting_missing(self.seen.missing, "state"):
                    self._record_optimizer_state(name, parameter, step)
        self.record_buffers(step)

    def buffers(self) -> dict[str, Tensor]:
        """Return the float buffers. One that has changed its shape is a cache, and is left out."""
        shapes = self._buffer_shapes
        return {
            name: buffer
            for name, buffer in self.network.named_buffers()
            if is_float(buffer) and shapes.setdefault(name, buffer.shape) == buffer.shape
        }

    def record_buffers(self, step: int) -> None:
        for name, buffer in self.buffers().items():
            self.recorder.add("buffer", name, step, buffer)

    def record(self) -> RankRecord:
        """Return what `Trace.from_records` needs from this rank."""
        return RankRecord(self.setup, self.seen, self.recorder.export())

    def scale(self) -> float:
        with noting_missing(self.seen.missing, "scales"):
            return reading.current_scale(self.scaler)
        return float("nan")

    def nonzero_gradients(self) -> list[str]:
        return [
            name
            for name, gradient in self._gradients()
            if (local := local_part(gradient)) is not None and local.numpy().any()
        ]

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """Record no tensors in this block, for passes and updates that are not part of a step."""
        was_paused, self._is_paused = self._is_paused, is_paused
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _gradients(self) -> Iterator[tuple[str, Tensor]]:
        with noting_missing(self.seen.missing, "raw"):
            for name, parameter in self.parameters.items():
                yield name, gradient_of(parameter)

    def _raw_gradients(self) -> Iterator[Array]:
        for name, gradient in self._gradients():
            if not self.records:
                yield from () if (local := local_part(gradient)) is None else [local.numpy()]
            elif (values := self.recorder.add("raw", name, self.step, gradient)) is not None:
                yield values

    def _record_optimizer_state(self, name: str, parameter: Tensor, step: int) -> None:
        roles = self.setup.state_roles
        for optimizer in self.optimizers:
            for role, tensor in reading.state_of(optimizer, parameter).items():
                if not role.endswith("_pow_acc"):
                    self.recorder.add(role, name, step, tensor, parameter)
                    roles += [role] * (role != "master" and role not in roles)
                elif step == self.setup.first_step:  # it tells how many updates came before
                    self.recorder.add(role, name, step, tensor)

    def _add(self, role: str, name: str, row: int, tensor: Tensor, owner: Tensor = None) -> None:
        if self.records and not self._is_paused:
            self.recorder.add(role, name, row, tensor, owner)

    def _record_update(self, parameter: Tensor, gradient: Tensor) -> None:
        self.has_stepped = True
        if name := self._names.get(parameter.name):
            self._add("gradient", name, self.step, gradient, parameter)
            is_judged = self._state_step == self.step and self.records and not self._is_paused
            if is_judged and name not in self._largest and self.recorder.samples(parameter):
                state = self._state_of(name)
                indices = largest.record_before(self.recorder, name, self.step, gradient, state)
                self._largest |= {} if indices is None else {name: indices}

    def _state_of(self, name: str) -> dict[str, Tensor]:
        """Return the weight, and the state that the optimizers keep for each of its elements."""
        state = {"weight": self.parameters[name]}
        with noting_missing(self.seen.missing, "state"):
            for optimizer in self.optimizers:
                state |= reading.state_of(optimizer, self.parameters[name])
        return {role: tensor for role, tensor in state.items() if not role.endswith("_pow_acc")}

    def _record_micro_batch(self, name: str, parameter: Tensor, gradient: Tensor) -> None:
        gradient = dense_gradient(gradient, parameter)
        self._add(f"micro{self.micro_batch}", name, self.step, gradient)

    def _record_output(self, name: str, output: Tensor) -> None:
        self.seen.probes.layer_order.append(name)

        def add(role: str, row: int, tensor: Tensor) -> None:
            if not self._is_paused:
                self.recorder.add(role, name, row, tensor)

        add("output", self.micro_batch, output)
        if not output.stop_gradient:
            output.register_hook(functools.partial(add, "output_grad", self.micro_batch))
