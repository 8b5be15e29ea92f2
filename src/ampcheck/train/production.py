"""Dygraph training with the fusions, overlaps and lists of production runs."""

import contextlib
import functools
import os
from unittest import mock

import paddle.distributed as dist

from ampcheck.cases.recipe import RunSpec
from ampcheck.models.api import Model
from ampcheck.paddle_internals.optimizers import enable_sharding_overlap, enable_tensor_fusion
from ampcheck.paddle_internals.tensors import gradient_of, local_part
from ampcheck.paddle_types import Function, PaddleObject, Tensor
from ampcheck.train import marks, memory
from ampcheck.train.dygraph import DygraphTrainer
from ampcheck.train.flat_state import FlatRecorder, data_parallel_peers


class ProductionTrainer(DygraphTrainer):
    def __init__(self, spec: RunSpec, model: Model) -> None:
        if spec.case.has("alltoall"):
            os.environ["FLAGS_enable_moe_utils"] = "true"  # noqa: SIM112
        super().__init__(spec, model)
        if self.case.has("llmlists"):
            marks.of_lists(self.seen, self.network)

    def shard_optimizer(self) -> None:
        super().shard_optimizer()
        if not self.case.has("tensorfusion"):
            return
        self.recorder = self.observer.recorder = FlatRecorder(self.seen)
        enable_tensor_fusion(self.optimizer)
        if self.case.has("zerooverlap"):
            # Paddle counts the backward hooks, to know when the last gradient is there.
            self.optimizer.gradient_accumulation_steps = self.case.micro_batches
            enable_sharding_overlap(self.optimizer, self.network)

    def run(self) -> None:
        with marks.of_calls(self.seen):
            super().run()
        if isinstance(self.recorder, FlatRecorder):
            self.recorder.join(data_parallel_peers(self.meshes))

    def forward_backward(self, step: int) -> float | None:
        with contextlib.ExitStack() as stack:
            if self.case.has("memory") and step == memory.MEASURED_STEP:
                stack.enter_context(memory.measuring(self.seen, self.network))
            if self.case.has("zerooverlap"):
                early = functools.partial(self._reduce_early, dist.reduce_scatter, step)
                stack.enter_context(mock.patch.object(dist, "reduce_scatter", early))
            return super().forward_backward(step)

    def _reduce_early(
        self, reduce: Function, step: int, *arguments: PaddleObject, **keywords: PaddleObject
    ) -> PaddleObject:
        """Record a buffer's gradients before reduce_scatter, which overwrites them in place.

        Each dtype has its own buffer, and the gradients in the others may not be complete yet.
        """
        marks.mark(self.seen, "overlapped reduce_scatter")
        for name, parameter in self.parameters.items() if self.records(step) else ():
            if _lies_in(gradient := gradient_of(parameter), buffer=arguments[1]):
                self.recorder.add("raw", name, step, gradient)
        return reduce(*arguments, **keywords)


def _lies_in(gradient: Tensor, buffer: Tensor) -> bool:
    if (local := local_part(gradient)) is None:
        return False
    return bool(0 <= local.data_ptr() - buffer.data_ptr() < buffer.size * buffer.element_size())
