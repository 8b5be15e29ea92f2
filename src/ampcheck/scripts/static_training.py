"""Follows a `dist.to_static` model, of which only the weights, losses and program can be seen."""

from typing import Any

import numpy as np
import paddle.distributed as dist

from ampcheck import paddle_internals
from ampcheck.cases.description import ScriptRun
from ampcheck.record.recorder import DTYPE_NAMES, Recorder, is_float
from ampcheck.record.trace import ParameterSpec, RankTrace, Setup
from ampcheck.scripts.notes import StepFacts, TrainingNotes
from ampcheck.scripts.training import TrainingRecord, sample_size

_PRODUCTS = ("pd_op.matmul", "pd_op.linear_v2", "pd_op.conv2d", "pd_op.fused_gemm_epilogue")


class StaticTraining:
    def __init__(self, number: int, model: Any) -> None:
        self._model, self._amp = model, paddle_internals.amp_strategy(model)
        dtype = DTYPE_NAMES[self._amp.dtype] if self._amp.enable else "fp32"
        level = self._amp.level.upper() if self._amp.enable else None
        run = ScriptRun(dtype=dtype, level=level, features=frozenset({"static"}))
        self.notes = TrainingNotes(number, run)
        self.steps = self.notes.steps
        self._seen, self._setup = RankTrace(), Setup({})
        self._recorder = Recorder(sample_size(len(self._weights())))
        for program in paddle_internals.training_programs(model):
            for op in program.global_block().ops:
                if op.name() in _PRODUCTS:
                    dtype = DTYPE_NAMES.get(op.result(0).dtype.name.lower(), "other")
                    self._seen.computed.append((0, "product", op.name(), dtype))
        self._record_weights()

    def after_step(self, line: str, loss: Any) -> None:
        self.steps.append(StepFacts(line, auto_cast_line=line if self._amp.enable else ""))
        seen = self._seen
        # Each rank has only its own part of the loss, so only the last rank's is kept.
        keeps_loss = loss is not None and dist.get_rank() == dist.get_world_size() - 1
        seen.losses.append(float(np.mean(loss, dtype=float)) if keeps_loss else None)
        seen.scales.append(1.0)
        seen.stepped.append(True)
        seen.overflowed.append(False)
        self._record_weights()

    def record(self) -> TrainingRecord:
        return TrainingRecord(self._setup, self._seen, self._recorder.export(), self.notes)

    def _weights(self) -> dict[str, Any]:
        weights = self._model.state_dict("param")
        return {name: weight for name, weight in weights.items() if is_float(weight)}

    def _record_weights(self) -> None:
        for name, weight in self._weights().items():
            self._setup.parameters[name] = ParameterSpec([], None, keeps_fp32=True)
            self._recorder.add("weight", name, len(self.steps), weight)
