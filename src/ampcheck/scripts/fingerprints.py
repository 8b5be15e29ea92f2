"""Cheap summaries of a running script's tensors, which show whether those have changed."""

import hashlib
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from ampcheck.paddle_internals import local_part
from ampcheck.record.halves import widened

_SMALL, _AT_LEAST = 1 << 16, 4
_NUMBERS_OF_AN_INPUT = 64


def small_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those of this rank's parameters that are cheap to look at, or else the smallest."""
    sizes = {n: math.prod(p.shape) for n, p in parameters.items() if local_part(p) is not None}
    limit = max([_SMALL, *sorted(sizes.values())[:_AT_LEAST]])
    return {name: parameters[name] for name, size in sizes.items() if size <= limit}


def sizes_of(tensors: Iterable[Any]) -> Any:
    """The sum of the magnitudes in this rank's part of each: 0 for a tensor that is not there."""
    parts = (local_part(tensor) for tensor in tensors)
    with np.errstate(invalid="ignore"):
        return np.array(
            [
                0.0 if part is None else np.abs(widened(part.numpy())).sum(dtype=np.float64)
                for part in parts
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
    return [float(number) for number in widened(values[picked]).real]


def random_state() -> str:
    return hashlib.sha256(pickle.dumps(paddle.get_rng_state())).hexdigest()[:16]


def norm_of(tensor: Any) -> float:
    part: Any = local_part(tensor)
    flat = widened(part.numpy()).ravel()
    with np.errstate(all="ignore"):
        return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
