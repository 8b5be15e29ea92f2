"""Follows a `dist.to_static` model. Its fp32 reference runs the same layers in dygraph mode."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import dtensor_from_local

from ampcheck.cases.description import ScriptRun
from ampcheck.paddle_internals.static import (
    amp_strategy,
    is_predicting,
    micro_batch_count,
    static_input_count,
    static_options,
    static_parts,
    training_programs,
)
from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import DistModel, Layer, Nested, Operation, Tensor
from ampcheck.record import reading
from ampcheck.record.recorder import DTYPE_NAMES, Recorder, is_float
from ampcheck.record.trace import ParameterSpec, RankTrace, Setup
from ampcheck.scripts.describing import with_layout
from ampcheck.scripts.fingerprints import has_split_rows, sample_of, tensors_in
from ampcheck.scripts.networks import Networks
from ampcheck.scripts.notes import StepFacts, TrainingNotes
from ampcheck.scripts.orders import UPDATE_STEPS
from ampcheck.scripts.reference_steps import ReferenceSteps
from ampcheck.scripts.training import TrainingRecord, sample_size
from ampcheck.train.linear_probe import layers_that_gather_batch
from ampcheck.train.static_observer import StaticObserver

_PRODUCTS = ("pd_op.matmul", "pd_op.linear_v2", "pd_op.conv2d", "pd_op.fused_gemm_epilogue")
_RANDOM = ("dropout", "uniform", "gaussian", "randint", "bernoulli", "multinomial", "randperm")
_OPTIMIZERS = ("adamw", "adam", "sgd", "momentum")


class _StaticNetworks(Networks):
    observer: StaticObserver

    def whole_tensors(self) -> contextlib.AbstractContextManager[dict[str, Tensor]]:
        """The program trains copies of the parameters, of which this rank's parts are returned."""
        return contextlib.nullcontext(self.observer.weights())


class StaticTraining:
    def __init__(
        self, number: int, model: DistModel, layers: list[Layer], reference_steps: ReferenceSteps
    ) -> None:
        self._model, self._reference_steps = model, reference_steps
        _, _, self._optimizer = static_parts(model)
        self._networks = networks = _StaticNetworks(self._optimizer, layers)
        self._amp = amp = amp_strategy(model)
        self._seen, self._setup = RankTrace(), Setup({})
        self._setup.rules = reading.update_rules([self._optimizer], networks.held)
        run = ScriptRun(features=frozenset({"static"}))
        if amp.enable:
            level, dtype = amp.level.upper(), DTYPE_NAMES[amp.dtype]
            mastergrad = amp.use_master_grad and level == "O2"
            run = replace(run, dtype=dtype, level=level, mastergrad=mastergrad)
        self.notes = TrainingNotes(number, with_layout(run, networks.held, self._optimizer))
        self.steps = self.notes.steps
        kinds = {rule.kind for rule in self._setup.rules.values()}
        unfollowed = [*static_options(model), *kinds.difference(_OPTIMIZERS)]
        self.notes.unfollowed = ", ".join(unfollowed + ["stage 3"] * (self.notes.run.zero == 3))
        self._recorder = Recorder(sample_size(len(networks.unfrozen())))
        self._observer = networks.observer = StaticObserver(
            networks.tensors, self._setup, self._seen, self._recorder, self.notes.run.ranks
        )
        self._observer.micro_batches = micro_batch_count(model)
        self._observer.hides_micro_batches = True
        self._observer.record_amp(amp)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        watching = self._observer.watching_compilation(self._networks.layers, lambda _: True)
        with contextlib.nullcontext() if self.notes.unfollowed else watching:
            yield
        for program in training_programs(self._model):
            for op in program.global_block().ops:
                if op.name() in _PRODUCTS:
                    dtype = DTYPE_NAMES.get(op.result(0).dtype.name.lower(), "other")
                    self._seen.computed.append((0, "product", op.name(), dtype))
                if op.name().removeprefix("pd_op.").startswith(_RANDOM) and _draws(op):
                    self.notes.unfollowed = f"the random op {op.name()}"

    @contextlib.contextmanager
    def stepping(self, facts: StepFacts, inputs: Nested, steps_left: int) -> Iterator[None]:
        """Wraps one call of the model."""
        notes, step, observer = self.notes, len(self.steps), self._observer
        facts.auto_cast_line = facts.line if self._amp.enable else ""
        facts.backward_line, facts.update_lines = facts.line, [facts.line]
        facts.backwards = observer.micro_batches
        facts.batch = batch_of(inputs)
        facts.has_split_input = any(map(has_split_rows, tensors_in(inputs)))
        if not step:
            self._record_state()
        is_compared = not notes.unfollowed and self._reference_steps.save(
            notes, self._networks, steps_left
        )
        notes.compared_steps += [step] * is_compared
        if is_compared and step > UPDATE_STEPS:  # a regularizer's term needs the weights
            observer.record_state(step, roles=["weight"])
        self._seen.scales.append(observer.scale())
        self._seen.rates[step] = [float(self._optimizer.get_lr())]
        yield
        records = is_compared or step < UPDATE_STEPS
        observer.after_step(step, self._model.outs, records)
        self._seen.stepped[-1] |= bool(notes.unfollowed)
        self._seen.losses.append(None)
        if (loss := self._model.outs.get("loss")) is not None:
            layout = observer.loss_layout(self._model)
            self._recorder.add_array("loss0", "1.0", step, np.mean(loss, dtype=float), layout)
        if records and any(rule.clip for rule in self._setup.rules.values()):
            for name, norm in observer.partial_norms():
                notes.partial_norms.setdefault(name, {})[step] = norm
        if not step and notes.run.mastergrad and notes.run.dp > 1:
            self._seen.probes.whole_batch += layers_that_gather_batch(self._networks.layers)
        self.steps.append(facts)
        if step < UPDATE_STEPS:
            self._record_state()

    def record(self) -> TrainingRecord:
        return TrainingRecord(self._setup, self._seen, self._recorder.export(), self.notes)

    def _record_state(self) -> None:
        if self.notes.unfollowed:
            weights = self._model.state_dict("param")
            for name, weight in weights.items():
                if is_float(weight):
                    self._recorder.add("weight", name, len(self.steps), weight)
        else:
            weights = self._observer.weights()
            weights = {name: weights[name] for name in self._networks.unfrozen() if name in weights}
            self._observer.record_state(len(self.steps), names=weights, with_powers=not self.steps)
        for name, weight in weights.items():
            self._setup.parameters[name] = ParameterSpec([], None, weight.dtype == paddle.float32)


def batch_of(inputs: Nested) -> list[list[float]]:
    return [sample_of(tensor) for tensor in tensors_in(inputs)]


def run_in_dygraph(model: DistModel, inputs: Sequence[Nested]) -> Nested:
    """Return what the model's program would: the loss, or in predict mode the outputs."""
    network, loss, _ = static_parts(model)
    tensors, count = paddle.utils.flatten(inputs), static_input_count(model)
    outputs = network(*tensors[:count])
    outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    return outputs if is_predicting(model) else loss(*outputs, *tensors[count:])


def micro_batches(model: DistModel, inputs: Sequence[Nested]) -> list[Sequence[Nested]]:
    if (count := micro_batch_count(model)) == 1:
        return [inputs]
    split = (_split_rows(tensor, count) for tensor in paddle.utils.flatten(inputs))
    return list(zip(*split, strict=True))


def _split_rows(tensor: Tensor, parts: int) -> list[Tensor]:
    """Split each rank's own rows, as gradient merge does."""
    if not tensor.is_dist():
        return list(tensor.split(parts))
    own: Tensor = local_part(tensor)
    mesh, placements = tensor.process_mesh, tensor.placements
    return [dtensor_from_local(part, mesh, placements) for part in own.split(parts)]


def as_fetched(result: Nested) -> Nested:
    """Return arrays, as a program does, or None on a rank that holds no result."""
    if isinstance(result, list):
        return [as_fetched(output) for output in result]
    if result.is_dist() and dist.get_rank() not in result.process_mesh.process_ids:
        return None
    part: Tensor = local_part(result)
    return part.numpy()


def _draws(op: Operation) -> bool:
    """A dropout with a probability of 0 is not traced, and one in test mode draws nothing."""
    return not op.attrs().get("is_test", False)
