"""Watches a moving average of the weights that a script keeps in half precision.

An average is recognised by its values: between steps, the script computes or stores a half tensor
that is close to a weight. A frozen copy, such as a teacher, is never written and so never seen.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from ampcheck import thresholds
from ampcheck.paddle_internals import local_part
from ampcheck.record.recorder import dtype_name
from ampcheck.scripts.fingerprints import sample_of
from ampcheck.scripts.notes import Average
from ampcheck.scripts.orders import UPDATE_STEPS
from ampcheck.scripts.training import Training
from ampcheck.scripts.wrapping import calling_package, users_line, wrap

_FUNCTIONS = ("add", "subtract", "lerp", "assign")
_METHODS = ("__add__", "__sub__", "__setitem__", "add_", "subtract_", "lerp_", "set_value", "copy_")
_WATCHED_WEIGHTS = 4


class Averages:
    def __init__(self, trainings: Callable[[], Sequence[Training]]) -> None:
        """`trainings` returns those that have stepped, or none while a pass or an update runs."""
        self._trainings = trainings
        self._written: dict[tuple[int, str], dict[int, Any]] = {}
        """By training and weight, then by step: the last values written, and the weight's."""

    def install(self) -> None:
        for owner, names in ((paddle, _FUNCTIONS), (paddle.Tensor, _METHODS)):
            for name in names:
                wrap(owner, name, self._write)

    def _write(self, call: Any, /, *arguments: Any, **options: Any) -> Any:
        result = call(*arguments, **options)
        trainings = self._trainings()
        tensor = arguments[0] if result is None else result
        if trainings and _is_half(tensor) and calling_package() not in ("paddle", "ampcheck"):
            for training in trainings:
                if len(training.steps) <= UPDATE_STEPS:
                    self._compare(training, tensor)
        return result

    def _compare(self, training: Training, tensor: Any) -> None:
        weights = training.networks.trained
        matrices = ((name, weight) for name, weight in weights.items() if weight.ndim > 1)
        for name, weight in itertools.islice(matrices, _WATCHED_WEIGHTS):
            if weight.shape != tensor.shape or weight is tensor or local_part(weight) is None:
                continue
            copy, own = np.array(sample_of(tensor)), np.array(sample_of(weight))
            limit = thresholds.AVERAGE_DISTANCE * math.hypot(*own)
            if copy.shape == own.shape and math.dist(copy, own) < limit:
                by_step = self._written.setdefault((training.notes.number, name), {})
                by_step[len(training.steps)] = copy, own
                average = training.notes.averages[name] = Average(users_line(), dtype_name(tensor))
                for (old, _), (new, target) in itertools.pairwise(by_step.values()):
                    average.updates += 1
                    average.due += int(np.sum(old != target))
                    average.stuck += int(np.sum((old != target) & (old == new)))


def _is_half(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and value.dtype in (paddle.float16, paddle.bfloat16)
