"""Cheap looks at a running script, which tell whether something has changed."""

import hashlib
import math
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import paddle

import ampcheck
from ampcheck.paddle_internals import local_part
from ampcheck.record.halves import widened

_SMALL, _AT_LEAST = 1 << 16, 4
_NUMBERS_OF_AN_INPUT = 64
_NEVER_THE_USERS = tuple(
    os.path.dirname(str(module.__file__)) + os.sep for module in (paddle, ampcheck)
)
_LIBRARIES = ("<", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def users_line() -> str:
    """The innermost line on the stack that belongs to no library, such as "train.py:12"."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((*_NEVER_THE_USERS, *_LIBRARIES)):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def small_ones(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those of this rank's parameters that are cheap to look at, or else the smallest."""
    sizes = {n: math.prod(p.shape) for n, p in parameters.items() if local_part(p) is not None}
    limit = max([_SMALL, *sorted(sizes.values())[:_AT_LEAST]])
    return {name: parameters[name] for name, size in sizes.items() if size <= limit}


def sizes_of(tensors: Iterable[Any]) -> Any:
    """The sum of the magnitudes in this rank's part of each: 0 for a tensor that is not there."""
    parts = (local_part(one) for one in tensors)
    with np.errstate(invalid="ignore"):
        return np.array(
            [
                0.0 if one is None else np.abs(widened(one.numpy())).sum(dtype=np.float64)
                for one in parts
            ]
        )


def differ(left: Any, right: Any) -> bool:
    return not np.array_equal(left, right, equal_nan=True)


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, paddle.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def excerpt(tensor: Any) -> list[float]:
    if (part := local_part(tensor)) is None:
        return []
    values = part.numpy().ravel()
    picked = np.linspace(0, values.size - 1, min(values.size, _NUMBERS_OF_AN_INPUT), dtype=int)
    return [float(one) for one in widened(values[picked]).real]


def random_state() -> str:
    return hashlib.sha256(pickle.dumps(paddle.get_rng_state())).hexdigest()[:16]


def norm_of(tensor: Any) -> float:
    part: Any = local_part(tensor)
    flat = widened(part.numpy()).ravel()
    with np.errstate(all="ignore"):
        return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
