"""The fp32 runs that a case is compared with. They record only what the checks read."""

import contextlib
import functools
import random
from collections.abc import Iterator

import numpy as np
import paddle

from ampcheck.cases.orders import (
    Arrays,
    NoiseOrders,
    NoisyBaselineOrders,
    OwnStepOrders,
    ReferenceOrders,
    ReplayOrders,
)
from ampcheck.launch import heartbeat
from ampcheck.launch.rank import own_number
from ampcheck.paddle_internals.optimizers import before_each_update
from ampcheck.paddle_internals.tensors import gradient_of, local_part, set_values
from ampcheck.paddle_types import Layer, Nested, Tensor
from ampcheck.record.noise import Noise, rounding_noise
from ampcheck.record.recorder import Recorder, is_float
from ampcheck.record.trace import RankRecord, RankTrace, ReplayRecord
from ampcheck.train.dygraph import DygraphTrainer
from ampcheck.train.weights import set_weights


class BaselineTrainer(DygraphTrainer):
    """Trains in fp32, for the reference loss curve and the case's initial weights."""

    def records(self, step: int) -> bool:
        return False


class NoisyBaselineTrainer(BaselineTrainer):
    """Trains in fp32 with noise at every step."""

    def forward_backward(self, step: int) -> float | None:
        orders = self.spec.replay
        assert isinstance(orders, NoisyBaselineOrders)
        seed = orders.draw * self.recipe.steps + step
        with rounding_noise(self.network, orders.noise, seed, step):
            return super().forward_backward(step)


class OwnStepTrainer(DygraphTrainer):
    """Gives another run's gradients to the optimizer, at that run's weights."""

    def run(self) -> None:
        assert isinstance(self.spec.replay, OwnStepOrders)
        self._orders = self.spec.replay
        self._given: Arrays = {}
        before_each_update(self.inner_optimizer, self._undo_clipping)
        self.run_steps(len(self._orders.steps))

    def step(self, step: int) -> None:
        set_weights(self.network, _row(self._orders.weights, step))
        self.begin(step)
        for name, values in self._orders.gradients.get(step, {}).items():
            parameter = self.parameters[name]
            self._given[parameter.name] = values = np.array(values, np.float32)
            parameter.grad = paddle.to_tensor(values)
        self.observer.after_backward()
        if step in self._orders.gradients:
            self.optimizer.step()
        self.optimizer.clear_grad(set_to_zero=False)
        self.observer.end()

    def _undo_clipping(self, parameter: Tensor, gradient: Tensor) -> None:
        """Restore the given gradient, which the case has clipped and regularized already."""
        paddle.assign(paddle.to_tensor(self._given[parameter.name]), gradient)


class ReplayTrainer(DygraphTrainer):
    """Computes gradients at another run's weights, without noise and with each draw of it."""

    def run(self) -> None:
        assert isinstance(self.spec.replay, ReplayOrders)
        self._orders = orders = self.spec.replay
        self._noise = noise = orders.noise or NoiseOrders()
        steps, part = orders.steps, own_number() % orders.parts
        self.setup.first_step = steps[0]
        draws = [draw for draw in range(noise.draws) if (draw + 1) % orders.parts == part]
        self._noisy = {draw: (Recorder(), dict[int, float | None]()) for draw in draws}
        self._record_buffers(self.recorder, steps[0])
        for row, step in enumerate(steps):
            weights = _row(orders.weights, row)
            self._set_buffers(orders.buffers.get(step, {}))
            passes: list[int | None] = [*draws] if step in noise.steps else []
            # The last pass of a step is not undone, so that buffers and dropout's masks advance.
            *undone, kept = passes if part and passes else [*passes, None]
            for draw in undone:
                with self._restoring_state():
                    self._pass(draw, step, weights)
            self._pass(kept, step, weights)

    def record(self) -> ReplayRecord:
        steps = self._orders.steps
        noisy: list[RankRecord | None] = [None] * self._noise.draws
        scales, never = [self.observer.scale()] * len(steps), [False] * len(steps)
        for draw, (recorder, losses) in self._noisy.items():
            seen = RankTrace([losses.get(step) for step in steps], scales, never, never)
            noisy[draw] = RankRecord(self.setup, seen, recorder.export())
        return ReplayRecord(self.setup, self.seen, self.recorder.export(), noisy)

    def _pass(self, draw: int | None, step: int, weights: Arrays) -> None:
        if draw is not None:
            with self.observer.paused():
                return self._noisy_pass(draw, step, weights)
        set_weights(self.network, weights)
        self.begin(step)
        with self._pinned(step):
            self.seen.losses.append(self.forward_backward(step))
        self.observer.after_backward()
        self.seen.stepped.append(False)
        return self._end_pass(self.recorder, step)

    def _noisy_pass(self, draw: int, step: int, weights: Arrays) -> None:
        orders, (recorder, losses) = self._noise, self._noisy[draw]
        seed, quantum = (orders.seed, draw, step), orders.quantum.get(step, 0)
        noise = Noise(orders.size, seed, quantum, orders.is_detailed)
        set_weights(self.network, {n: noise.on_weight(w, orders.dtype) for n, w in weights.items()})
        in_loss = noise.in_cross_entropy() if orders.in_loss else contextlib.nullcontext()
        hooks = noise.in_layers(self.network), self._pinned(step)
        first, last = reversed(hooks) if orders.moves_pins else hooks
        with first, last, in_loss:
            losses[step] = self.forward_backward(step)
        for name, parameter in self.parameters.items():
            recorder.add("raw", name, step, gradient_of(parameter))
        self._end_pass(recorder, step)

    def _end_pass(self, recorder: Recorder, step: int) -> None:
        self._record_buffers(recorder, step + 1)
        for parameter in self.parameters.values():
            parameter.clear_gradient(False)
        heartbeat()

    def _record_buffers(self, recorder: Recorder, step: int) -> None:
        """Record the buffers, and the frozen parameters in which Paddle keeps statistics."""
        frozen = {name: p for name, p in self.parameters.items() if p.stop_gradient}
        for name, tensor in (frozen | self.observer.buffers()).items():
            recorder.add("buffer", name, step, tensor)

    def _set_buffers(self, values: Arrays) -> None:
        for name, buffer in self.observer.buffers().items() if values else ():
            local: Tensor = local_part(buffer)
            fits = name in values and local is not None and list(values[name].shape) == local.shape
            # Masks and tables of positions never change, and comparing is quicker than assigning.
            if fits and not np.array_equal(values[name], local.numpy()):
                set_values(local, np.array(values[name]))

    @contextlib.contextmanager
    def _restoring_state(self) -> Iterator[None]:
        """Restore buffers and random state after the block, so that the next pass repeats it."""
        parts = {name: local_part(buffer) for name, buffer in self.observer.buffers().items()}
        buffers = {name: part.numpy().copy() for name, part in parts.items() if part is not None}
        states = paddle.get_rng_state(), np.random.get_state(), random.getstate()
        yield
        self._set_buffers(buffers)
        paddle.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])

    @contextlib.contextmanager
    def _pinned(self, step: int) -> Iterator[None]:
        """Replace the values of each layer's first output with the pins. Gradients still flow."""
        pins = dict(self._orders.pins if step == self._orders.steps[-1] else {})

        def pin(name: str, layer: Layer, inputs: Nested, output: Nested) -> Nested:
            if type(output) is tuple and output:
                return pin(name, layer, inputs, output[0]), *output[1:]
            values = pins.pop(name, None) if is_float(output) else None
            if values is None or list(values.shape) != output.shape:
                return output
            return paddle.to_tensor(np.array(values)) + (output - output.detach())

        with contextlib.ExitStack() as hooks:
            for name, layer in self.network.named_sublayers() if pins else ():
                hooks.callback(
                    layer.register_forward_post_hook(functools.partial(pin, name)).remove
                )
            yield


def _row(tensors: Arrays, row: int) -> Arrays:
    return {name: values[row, ...] for name, values in tensors.items()}


REFERENCES: dict[type[ReferenceOrders], type[DygraphTrainer]] = {
    ReplayOrders: ReplayTrainer,
    NoisyBaselineOrders: NoisyBaselineTrainer,
    OwnStepOrders: OwnStepTrainer,
}
