"""Follows a `dist.to_static` model, of which only the weights, losses and program can be seen."""

from dataclasses import asdict
from typing import Any

import numpy as np
import paddle.distributed as dist

from ampcheck import paddle_internals
from ampcheck.record.recorder import DTYPE_NAMES, is_float
from ampcheck.record.trace import ParameterSpec, RankTrace, Setup
from ampcheck.scripts.orders import StepFacts
from ampcheck.scripts.training import new_recorder

_PRODUCTS = ("pd_op.matmul", "pd_op.linear_v2", "pd_op.conv2d", "pd_op.fused_gemm_epilogue")


class StaticTraining:
    def __init__(self, number: int, model: Any) -> None:
        self.number, self._model = number, model
        self.steps: list[StepFacts] = []
        self._seen, self._setup = RankTrace(), Setup({})
        self._recorder = new_recorder(len(self._weights()), is_hybrid=True)
        self._amp = paddle_internals.amp_strategy(model)
        for program in paddle_internals.training_programs(model):
            for op in program.global_block().ops:
                if op.name() in _PRODUCTS:
                    dtype = DTYPE_NAMES.get(op.result(0).dtype.name.lower(), "other")
                    self._seen.computed.append((0, "product", op.name(), dtype))
        self._record_weights()

    def after_step(self, line: str, loss: Any) -> None:
        self.steps.append(StepFacts(line, auto_cast_line=line if self._amp.enable else ""))
        seen = self._seen
        # Each rank has only its own part of the loss, so one speaks for all.
        speaks = loss is not None and dist.get_rank() == dist.get_world_size() - 1
        seen.losses.append(float(np.mean(loss, dtype=float)) if speaks else None)
        seen.scales.append(1.0)
        seen.stepped.append(True)
        seen.overflowed.append(False)
        self._record_weights()

    def describe(self) -> dict[str, Any]:
        if not self._amp.enable:
            return {"dtype": "fp32", "level": None}
        return {"dtype": DTYPE_NAMES[self._amp.dtype], "level": self._amp.level.upper()}

    def record(self) -> dict[str, Any]:
        steps = [asdict(facts) for facts in self.steps]
        script = {
            **{"number": self.number, "frame": self.describe()},
            **{"steps": steps, "is_static": True},
        }
        tensors = self._recorder.export()
        return {"setup": self._setup, "rank": self._seen, "tensors": tensors, "script": script}

    def _weights(self) -> dict[str, Any]:
        weights = self._model.state_dict("param")
        return {name: weight for name, weight in weights.items() if is_float(weight)}

    def _record_weights(self) -> None:
        for name, weight in self._weights().items():
            self._setup.parameters[name] = ParameterSpec([], None, keeps_fp32=True)
            self._recorder.add("weight", name, len(self.steps), weight)
