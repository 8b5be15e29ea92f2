"""Training under Paddle's pipeline schedules, where each rank runs only its own stages."""

import contextlib
import logging
from collections.abc import Iterator

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.auto_parallel.pipelining import schedules
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage

from ampcheck.cases.recipe import RunSpec
from ampcheck.data.batches import Batch, micro_batches, validation_batch
from ampcheck.errors import UsageError
from ampcheck.models.api import Model
from ampcheck.paddle_types import Layer, Nested, Optimizer, PaddleObject, Tensor
from ampcheck.record.observer import Observer
from ampcheck.train.calling import in_rank_order, output_loss
from ampcheck.train.dygraph import DygraphTrainer, loss_value


class ObservedStage(PipelineStage):
    """Tells the observer which micro-batch is running, and keeps other passes unrecorded.

    Before its first step a schedule runs the model once on zeros, to learn the shapes.
    """

    observer: Observer

    def forward_one_chunk(
        self, index: int, *arguments: PaddleObject, **keywords: PaddleObject
    ) -> PaddleObject:
        with self._observing(index):
            return super().forward_one_chunk(index, *arguments, **keywords)

    def backward_one_chunk(
        self, index: int, *arguments: PaddleObject, **keywords: PaddleObject
    ) -> PaddleObject:
        with self._observing(index):
            return super().backward_one_chunk(index, *arguments, **keywords)

    @contextlib.contextmanager
    def _observing(self, index: int) -> Iterator[None]:
        self.observer.micro_batch = index
        with self.observer.paused(not self.observer.network.training):
            yield


class ScheduleTrainer(DygraphTrainer):
    def __init__(self, spec: RunSpec, model: Model) -> None:
        super().__init__(spec, model)
        schedules.logger.setLevel(logging.WARNING)  # or it logs every send and receive
        self.pipeline = self._new_pipeline()
        self._weights: list[float] = []

    def forward_backward(self, step: int) -> float | None:
        weight = self.recipe.loss_weight(step)
        losses, _, _ = self._run(self.batch(step), weight)
        if not losses:
            return None
        return sum(loss_value(loss) or 0.0 for loss in losses) / (weight * self.observer.scale())

    def validate(self) -> float | None:
        """Compute the loss from the merged output. A schedule always runs its backward pass."""
        self.network.eval()
        batch = validation_batch(self.model, self.recipe)
        _, output, labels = self._run(batch, 1.0, return_output=True)
        if output is None:
            return None
        with paddle.no_grad(), self.auto_cast():
            return loss_value(output_loss(self.model, output, labels))

    def excluded_layers(self) -> list[Layer]:
        """Leave out layers with a tied weight, because its copies need the same dtype."""
        excluded = super().excluded_layers()
        if not (excluded and (copies := self.seen.probes.copies)):
            return excluded
        owners = {name.rpartition(".")[0] for pair in copies.items() for name in pair}
        untied = (layer for path, layer in self.partition.layers.items() if path not in owners)
        return [excluded[0], *(layer for layer in untied if isinstance(layer, excluded[1]))]

    def _run(
        self, batch: Batch, weight: float, **options: PaddleObject
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Run a batch. The last stage gets the scaled losses, the output and the labels."""
        case, rank = self.case, dist.get_rank()
        self._weights = [weight * share for _, share in micro_batches(batch, case.micro_batches)]
        inputs, labels = self.to_tensors(
            (in_rank_order(batch[0], case), in_rank_order(batch[1], case))
        )
        arguments = [inputs] if rank in self.meshes[0].process_ids else []
        target = labels if rank in self.meshes[-1].process_ids else None
        losses: list[Tensor] = []
        with self.observer.paused(), self.auto_cast():
            output = self.pipeline.step(*arguments, target=target, losses=losses, **options)
        return losses, output, labels

    def _scaled_loss(self, output: Nested, labels: Nested) -> Tensor:
        weight = self._weights[self.observer.micro_batch]
        loss = output_loss(self.model, output, labels)
        # The whole step runs under auto_cast, which at O2 may multiply by the scale in fp16.
        with paddle.amp.auto_cast(enable=False):
            return self.scaler.scale(loss * weight)

    def _new_pipeline(self) -> PaddleObject:
        case = self.case
        columns = np.arange(case.ranks).reshape(case.pp, -1).T.tolist()
        groups = [dist.new_group(ranks) for ranks in columns]  # every rank must make every group
        group = groups[dist.get_rank() % len(columns)]
        shared = [
            {"params": [self.parameters[original], self.parameters[copy]]}
            for copy, original in self.seen.probes.copies.items()
        ]
        chunks, stages = self._chunks(), []
        for index in range(group.rank, len(chunks), case.pp):
            stage = ObservedStage(
                chunks[index], index, len(chunks), group=group, shared_parameters=shared or None
            )
            stage.observer = self.observer
            stages.append(stage)
        if case.schedule == "vpp":
            return schedules.ScheduleVPP(stages, case.micro_batches, self._scaled_loss)
        schedule = schedules.Schedule1F1B if case.schedule == "1f1b" else schedules.ScheduleFThenB
        return schedule(stages[0], case.micro_batches, self._scaled_loss)

    def _chunks(self) -> list[Layer]:
        children, blocks = dict(self.network.named_children()), self.partition.blocks
        if not (isinstance(self.network, nn.Sequential) and blocks and set(blocks) <= {*children}):
            raise UsageError(
                f"{self.case} cuts {self.model.name} between its blocks, so `build` must return "
                "an nn.Sequential whose children include the layers that the plan's blocks names."
            )
        chunks: dict[int, list[Layer]] = {}
        for name, child in children.items():
            chunks.setdefault(self.partition.chunks[name], []).append(child)
        return [nn.Sequential(*layers) for layers in chunks.values()]

    def _place(self) -> Optimizer:
        self.copy_tied_parameters()
        return super()._place()
