"""Training as a static graph, through dist.to_static."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import dtensor_from_local
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec
from paddle.distributed.fleet.utils import recompute
from paddle.jit.dy2static.convert_call_func import is_unsupported
from paddle.jit.dy2static.utils import get_temp_dir

from ampcheck.cases.axes import PADDLE_DTYPES
from ampcheck.cases.recipe import RunSpec
from ampcheck.data.batches import Batch, micro_batches, validation_batch
from ampcheck.models.api import Model, matches
from ampcheck.paddle_internals.static import add_fused_pass, loss_name
from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Array, Function, Nested, PaddleObject, Placement, Tensor
from ampcheck.record.reading import update_rules
from ampcheck.train import marks, memory
from ampcheck.train.calling import in_rank_order
from ampcheck.train.flat_state import FlatRecorder, data_parallel_peers
from ampcheck.train.static_observer import StaticObserver
from ampcheck.train.static_overflow import OverflowPlanter
from ampcheck.train.static_strategy import prepare_process, strategy_for
from ampcheck.train.static_values import placements_of
from ampcheck.train.trainer import Trainer

# On its first call Paddle lists every function of NumPy and more. Forked ranks inherit the list.
is_unsupported(lambda: None)


class StaticTrainer(Trainer):
    def __init__(self, spec: RunSpec, model: Model) -> None:
        prepare_process(spec.case)
        super().__init__(spec, model)
        case = self.case
        if case.level:
            paddle.amp.decorate(self.network, self.optimizer, case.level, PADDLE_DTYPES[case.dtype])
        self.setup.rules = update_rules([self.optimizer], self.parameters)
        self.shard_optimizer()
        blocks = [type(self.partition.layers[name]).__name__ for name in self.partition.blocks]
        strategy = strategy_for(case, self.recipe.initial_scale, "".join(blocks[:1]))
        self.planter = OverflowPlanter(self.setup.parameters, self.recipe.planted_overflows)
        if case.has("tensorfusion"):
            self.recorder = FlatRecorder(self.seen)
        self.observer = observer = StaticObserver(
            self.parameters, self.setup, self.seen, self.recorder, case.ranks
        )
        observer.planter, observer.micro_batches = self.planter, case.micro_batches
        observer.hides_micro_batches = case.hides_micro_batches
        observer.record_amp(strategy.amp)
        if case.has("recompute"):
            self._recompute_blocks()
        if case.has("llmlists"):
            marks.of_lists(self.seen, self.network)
        if case.has("syncshared"):
            self._expect_copy_of_tied_weight()
        self.program = dist.to_static(
            self.network,
            loss=_WeightedLoss(model),
            optimizer=self.optimizer,
            strategy=strategy,
            input_spec=self._input_specs(),
        )
        self._compile()
        if case.marks():
            marks.of_programs(self.seen, self.program)
        self.observer.attach(self.program)
        self._loss_placements = self._find_loss_placements()

    def step(self, step: int) -> None:
        self.planter.set_for(step)
        self.seen.scales.append(self.observer.scale())
        self.seen.rates[step] = [self.optimizer.get_lr()]
        batch, weight = self.batch(step), self.recipe.loss_weight(step)
        is_measured = self.case.has("memory") and step == memory.MEASURED_STEP
        with memory.measuring(self.seen, self.program) if is_measured else contextlib.nullcontext():
            loss = self.program(*self._feeds(batch, weight))
        self.seen.losses.append(None if loss is None else self._whole_loss(loss) / weight)
        self.observer.after_step(step, self.program.outs, self.records(step))

    def record_state(self, step: int) -> None:
        self.observer.record_state(step)

    def finish(self) -> None:
        if isinstance(self.recorder, FlatRecorder):
            self.recorder.join(data_parallel_peers(self.meshes))
        if self.case.micro_batches > 1:  # DistModel would run the training plan in eval mode too
            return
        with _removing_converted_code():
            self.program.eval()
        self._loss_placements = self._find_loss_placements()
        loss = self.program(*self._feeds(validation_batch(self.model, self.recipe), 1.0))
        self.seen.validation_loss = None if loss is None else self._whole_loss(loss)

    def shard_optimizer(self) -> None:
        if not self.case.has("tensorfusion") or self.case.has("parallelize"):
            super().shard_optimizer()
            return
        every_stage = dist.ShardingStage1("dp", dist.auto_parallel.get_mesh())  # fusion needs all
        self.optimizer = dist.shard_optimizer(self.optimizer, every_stage)

    def _compile(self) -> None:
        if self.case.has("gradadd"):
            add_fused_pass(self.program, "fused_linear_param_grad_add_pass")
        watching = self.observer.watching_compilation(
            self.partition.layers, lambda layer: matches(layer, self.model.fp32_layers)
        )
        with _removing_converted_code(), watching:
            self.program.train()

    def _recompute_blocks(self) -> None:
        for block in (self.partition.layers[name] for name in self.partition.blocks):
            block.forward = _Recomputed(block.forward).forward

    def _expect_copy_of_tied_weight(self) -> None:
        """Register the separate parameter that Paddle's pass creates on the last stage."""
        copy, original = "head.weight", "embed.weight"
        specs, ranks = self.setup.parameters, self.meshes[-1].process_ids
        specs[copy] = replace(specs[original], ranks=ranks)
        self.setup.rules[copy] = self.setup.rules[original]
        self.seen.probes.copies = {copy: original}
        self.observer.names[f"shared_{self.parameters[original].name}"] = copy

    def _input_specs(self) -> list[list[PaddleObject]]:
        """Describe the inputs of one micro-batch, for which the program is compiled."""
        batch = self.batch(0)
        inputs, labels = self.to_tensors(micro_batches(batch, self.case.micro_batches)[0][0])
        describe = DistributedInputSpec.from_dtensor
        weight = describe(self._weights([1.0]), "loss_weight")
        return [[describe(inputs, "inputs")], [describe(labels, "labels"), weight]]

    def _feeds(self, batch: Batch, weight: float) -> list[Tensor]:
        """Return the inputs, ordered so that each rank's micro-batches match the twin's."""
        count = self.case.micro_batches
        inputs, labels = (in_rank_order(rows, self.case) for rows in batch)
        # Gradient merge averages, so a micro-batch with its fair share of labels weighs 1.
        weights = [share * count * weight for _, share in micro_batches(batch, count)]
        return [*self.to_tensors((inputs, labels)), self._weights(weights)]

    def _weights(self, weights: list[float]) -> Tensor:
        tensor = paddle.to_tensor(weights, "float32")
        return dist.shard_tensor(tensor, self.meshes[-1], [dist.Replicate()] * 2)

    def _find_loss_placements(self) -> list[Placement]:
        """Return the loss's placements, or [] on a pipeline stage that does not hold it."""
        name = loss_name(self.program)
        loss = self.program.dist_main_program().get_output_value_by_name(name)
        return [] if paddle.pir.is_fake_value(loss) else placements_of(loss)

    def _whole_loss(self, local: Array) -> float:
        """Compute the whole loss from this rank's part of each micro-batch's loss."""
        mean, placements = np.mean(local, dtype=float), self._loss_placements
        if not any(placement.is_partial() for placement in placements):
            return float(mean)
        mesh = self.meshes[-1]
        partial = dtensor_from_local(paddle.to_tensor(mean, "float32"), mesh, placements)
        whole: Tensor = local_part(dist.reshard(partial, mesh, [dist.Replicate()] * 2))
        return float(whole)


class _Recomputed:
    def __init__(self, forward: Function) -> None:
        self.inner = forward

    def forward(self, *inputs: Nested, **keywords: PaddleObject) -> Nested:
        return recompute(self.inner, *inputs, **keywords)


class _WeightedLoss(paddle.nn.Layer):
    """Takes the loss's weight as an input, because it changes while the program does not."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.loss: PaddleObject = model.loss

    def forward(self, output: Nested, labels: Nested, weight: Tensor) -> Nested:
        loss = self.loss(output, labels)
        with paddle.amp.auto_cast(False):
            return loss.astype("float32") * weight.sum()


@contextlib.contextmanager
def _removing_converted_code() -> Iterator[None]:
    """Delete Paddle's generated code, since forked ranks do not run its exit handler."""
    try:
        yield
    finally:
        shutil.rmtree(get_temp_dir(), ignore_errors=True)
