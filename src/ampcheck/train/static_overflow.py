"""Puts an overflow into one element of a static graph's gradients, on the ranks that hold it."""

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.paddle_internals.ops import operation
from ampcheck.paddle_internals.static import current_place, local_shape, undefined_place
from ampcheck.paddle_types import Array, Value
from ampcheck.record.overflow import choose_gradient, set_non_finite
from ampcheck.record.trace import ParameterSpec
from ampcheck.train.static_values import Variable, join_job


class OverflowPlanter:
    """Makes the program add a variable to each gradient, which is zero except at an overflow."""

    def __init__(self, specs: dict[str, ParameterSpec], steps: tuple[int, ...]) -> None:
        self.steps = steps
        self._stages = list(
            dict.fromkeys(tuple(spec.ranks) for spec in specs.values() if spec.ranks)
        )
        self._zeros: dict[str, Array] = {}
        self._variables: list[Variable] = []
        self._place = current_place()

    def declare(self, name: str, gradient: Value) -> Variable:
        """Create the variable for a gradient. Call it while the gradient has its placements."""
        variable = Variable.like(gradient, f"ampcheck.overflow.{name}")
        dtype = np.float16 if variable.layout.dtype == "fp16" else np.float32
        self._zeros[variable.name] = np.zeros(local_shape(gradient), dtype)
        self._variables.append(variable)
        return variable

    def insert(self, variable: Variable, gradient: Value) -> None:
        source = gradient.get_defining_op()
        paddle.pir.set_insertion_point_after(source)
        anywhere = undefined_place()
        addend = operation("data")(variable.name, gradient.shape, gradient.dtype, anywhere)
        addend.persistable = True
        total = operation("add")(gradient, addend)
        gradient.replace_all_uses_with(total)
        total.get_defining_op().operand(0).set_source(gradient)
        for value in (addend, total):
            join_job(value.get_defining_op(), source.op_role, source)

    def set_for(self, step: int) -> None:
        values = {name: zeros.copy() for name, zeros in self._zeros.items()}
        if step in self.steps and (target := self._target(turn := self.steps.index(step))):
            set_non_finite(values[target.name], turn)
        for name, array in values.items():
            paddle.static.global_scope().var(name).get_tensor().set(array, self._place)

    def _target(self, turn: int) -> Variable | None:
        """Return this rank's variable for an overflow. Turns cycle through stages and ranks."""
        visit, stage = divmod(turn, len(self._stages))
        ranks = self._stages[stage]
        if dist.get_rank() not in ranks:
            return None
        chosen = ranks[(visit + stage - 1) % len(ranks)]
        target = choose_gradient(self._variables, visit, lambda v: v.layout.replicas(chosen))
        return target if dist.get_rank() in target.layout.replicas(chosen) else None
