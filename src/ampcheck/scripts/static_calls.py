"""Wraps `dist.to_static`'s model. A rerun compiles nothing, and runs its layers in dygraph mode."""

import contextlib
import inspect

import paddle
import paddle.distributed as dist

from ampcheck.paddle_internals.optimizers import inner_optimizer, keep_parameter_groups
from ampcheck.paddle_internals.static import is_training, set_mode, static_parts
from ampcheck.paddle_types import DistModel, Function, Nested
from ampcheck.scripts import static_training
from ampcheck.scripts.notes import StepFacts
from ampcheck.scripts.state import ScriptState
from ampcheck.scripts.static_training import StaticTraining
from ampcheck.scripts.wrapping import users_line, wrap


class StaticCalls:
    def __init__(self, state: ScriptState) -> None:
        self._state = state

    def install(self) -> None:
        wrap(dist.DistModel, "__init__", self._new_model)
        wrap(dist.DistModel, "__call__", self._step)
        for name in ("train", "eval", "predict"):
            wrap(dist.DistModel, name, self._mode)
        for name in ("state_dict", "set_state_dict"):
            wrap(dist.DistModel, name, self._state_dict)

    def _new_model(self, call: Function, /, *arguments: object, **options: object) -> None:
        given = inspect.signature(call).bind(*arguments, **options).arguments
        if given.get("optimizer"):
            keep_parameter_groups(given["optimizer"])
        call(*arguments, **options)

    def _mode(self, call: Function, model: DistModel) -> None:
        """`train`, `eval` and `predict` compile a program, unless this is a rerun."""
        state = self._state
        if state.orders.is_rerun:
            set_mode(model, call.__name__)
            return
        with state.within("static"), contextlib.ExitStack() as stack:
            has_optimizer = static_parts(model)[2] is not None
            if call.__name__ == "train" and has_optimizer and id(model) not in state.static:
                number, layers = state.next_number, [*state.layers.values()]
                training = StaticTraining(number, model, layers, state.reference_steps)
                state.static[id(model)] = training
                stack.enter_context(training.compiling())
            call(model)

    def _state_dict(
        self, call: Function, model: DistModel, /, *arguments: object, **options: object
    ) -> object:
        """A rerun has no program to save or load. It gets its weights from the first run."""
        if not self._state.orders.is_rerun:
            return call(model, *arguments, **options)
        network = static_parts(model)[0]
        return network.state_dict() if call.__name__ == "state_dict" else None

    def _step(self, call: Function, model: DistModel, /, *inputs: Nested) -> object:
        state = self._state
        if state.orders.is_rerun:
            return self._step_in_dygraph(model, inputs)
        training = state.static.get(id(model)) if is_training(model) else None
        with state.within("static"), contextlib.ExitStack() as stack:
            if training:
                facts, left = StepFacts(users_line(), state.steps), state.steps_left
                stack.enter_context(training.stepping(facts, inputs, left))
            result = call(model, *inputs)
        if training:
            state.count_step()
        return result

    def _step_in_dygraph(self, model: DistModel, inputs: Nested) -> object:
        if not is_training(model):
            with paddle.no_grad():
                return static_training.as_fetched(static_training.run_in_dygraph(model, inputs))
        network, _, optimizer = static_parts(model)
        facts = self._state.begin_step(inner_optimizer(optimizer)).facts
        assert facts
        facts.batch = static_training.batch_of(inputs)
        for micro_batch in (parts := static_training.micro_batches(model, inputs)):
            with self._state.within("forward"):
                loss = static_training.run_in_dygraph(model, micro_batch)
            (loss / len(parts)).backward()
        with self._state.stepping(optimizer, through_scaler=False):
            network.clear_gradients(set_to_zero=False)  # each step gets the first run's weights
        return static_training.as_fetched(loss)
