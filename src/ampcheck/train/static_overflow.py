"""Puts an overflow into one element of a static graph's gradients, on as few ranks as hold it."""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck import paddle_internals
from ampcheck.record.trace import ParameterSpec
from ampcheck.train.static_values import Variable, join_job


class Poisons:
    """The program adds a variable to each gradient. It is zero, except at a planted overflow."""

    def __init__(self, specs: dict[str, ParameterSpec], steps: tuple[int, ...]) -> None:
        self.steps = steps
        self._stages = list(
            dict.fromkeys(tuple(spec.ranks) for spec in specs.values() if spec.ranks)
        )
        self._zeros: dict[str, Any] = {}
        self._variables: list[Variable] = []
        self._place = paddle_internals.current_place()

    def declare(self, name: str, gradient: Any) -> Variable:
        """Call it while `gradient` still has its placements."""
        variable = Variable.like(gradient, f"ampcheck.poison.{name}")
        dtype = np.float16 if variable.layout.dtype == "fp16" else np.float32
        self._zeros[variable.name] = np.zeros(paddle_internals.local_shape(gradient), dtype)
        self._variables.append(variable)
        return variable

    def insert(self, variable: Variable, gradient: Any) -> None:
        source = gradient.get_defining_op()
        paddle.pir.set_insertion_point_after(source)
        anywhere = paddle_internals.undefined_place()
        poison = paddle_internals.operation("data")(
            variable.name, gradient.shape, gradient.dtype, anywhere
        )
        poison.persistable = True
        poisoned = paddle_internals.operation("add")(gradient, poison)
        gradient.replace_all_uses_with(poisoned)
        poisoned.get_defining_op().operand(0).set_source(gradient)
        for value in (poison, poisoned):
            join_job(value.get_defining_op(), source.op_role, source)

    def set_for(self, step: int) -> None:
        values = {name: zeros.copy() for name, zeros in self._zeros.items()}
        if step in self.steps and (target := self._target(turn := self.steps.index(step))):
            values[target.name].flat[-(turn % 2)] = (np.inf, np.nan, -np.inf)[turn % 3]
        for name, array in values.items():
            paddle.static.global_scope().var(name).get_tensor().set(array, self._place)

    def _target(self, turn: int) -> Variable | None:
        """Over a run's overflows, visit each stage, split and whole gradients, and the ranks."""
        visit, stage = divmod(turn, len(self._stages))
        ranks = self._stages[stage]
        if dist.get_rank() not in ranks:
            return None
        chosen = ranks[(visit + stage - 1) % len(ranks)]
        candidates = self._variables
        rarest = min(candidates, key=lambda one: len(one.layout.replicas(chosen)))
        target = [rarest, candidates[-1], candidates[len(candidates) // 2]][visit % 3]
        return target if dist.get_rank() in target.layout.replicas(chosen) else None
