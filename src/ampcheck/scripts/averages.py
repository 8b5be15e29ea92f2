"""Watches a moving average of the weights that a script keeps in half precision.

An average is recognised by its values: between steps, the script computes or stores a half tensor
that is close to a weight. A frozen copy, such as a teacher, is never written and so never seen.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import paddle

from ampcheck import thresholds
from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Function, PaddleObject, Tensor
from ampcheck.record.recorder import dtype_name
from ampcheck.scripts.fingerprints import sample_of
from ampcheck.scripts.notes import Average
from ampcheck.scripts.orders import UPDATE_STEPS
from ampcheck.scripts.training import Training
from ampcheck.scripts.wrapping import calling_package, users_line, wrap

_FUNCTIONS = ("add", "subtract", "lerp", "assign")
_METHODS = ("__add__", "__sub__", "__setitem__", "add_", "subtract_", "lerp_", "set_value", "copy_")
_DESTINATIONS = {"assign": 1, "set_value": 0, "copy_": 0}
_WATCHED_WEIGHTS = 4


class Averages:
    def __init__(self, trainings: Callable[[], Sequence[Training]]) -> None:
        """`trainings` returns those that are stepping, or none while a pass or an update runs."""
        self._trainings = trainings
        self._written: dict[tuple[int, str], dict[int, PaddleObject]] = {}
        """By training and weight, then by step: the last values written, and the weight's."""

    def install(self) -> None:
        for owner, names in ((paddle, _FUNCTIONS), (paddle.Tensor, _METHODS)):
            for name in names:
                wrap(owner, name, self._write)

    def _write(self, call: Function, /, *arguments: object, **options: object) -> object:
        trainings = [
            training for training in self._trainings() if len(training.steps) <= UPDATE_STEPS
        ]
        if not trainings or calling_package() in ("paddle", "ampcheck"):
            return call(*arguments, **options)
        # Under decorate's save_dtype, state_dict() gives fp32 copies, and what they get is lost.
        position = _DESTINATIONS.get(call.__name__, len(arguments))
        for target in arguments[position : position + 1]:
            for training in trainings if _is_widened_half(target) else ():
                self._compare(training, target)
        result = call(*arguments, **options)
        if _is_half(tensor := arguments[0] if result is None else result):
            for training in trainings:
                self._compare(training, tensor)
        return result

    def _compare(self, training: Training, tensor: Tensor) -> None:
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
                is_copied = not _is_half(tensor)
                dtype = dtype_name(weight if is_copied else tensor)
                average = training.notes.averages[name] = Average(users_line(), dtype, is_copied)
                for (old, _), (new, target) in itertools.pairwise(by_step.values()):
                    average.updates += 1
                    average.due += int(np.sum(old != target))
                    average.stuck += int(np.sum((old != target) & (old == new)))


def _is_half(value: object) -> bool:
    return isinstance(value, paddle.Tensor) and value.dtype in (paddle.float16, paddle.bfloat16)


def _is_widened_half(value: object) -> bool:
    """Return whether this is an fp32 matrix with none of the 13 bits that fp16 and bf16 lack."""
    if not isinstance(value, paddle.Tensor) or value.dtype != paddle.float32 or value.ndim < 2:
        return False
    return not (np.array(sample_of(value), np.float32).view(np.uint32) & 0x1FFF).any()
