"""Cheap summaries of a running script's tensors, which show whether those have changed."""

import hashlib
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray

from ampcheck.paddle_internals.tensors import local_part, values_of
from ampcheck.paddle_types import Nested, Tensor
from ampcheck.record.halves import widened

_SMALL_ELEMENTS, _LEAST_PARAMETERS = 1 << 16, 4
_VALUES_PER_INPUT = 64

Sizes = NDArray[np.float64]


def small_parameters(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return this rank's parameters that are cheap to read, or else its smallest few."""
    sizes = {n: math.prod(p.shape) for n, p in parameters.items() if local_part(p) is not None}
    limit = max([_SMALL_ELEMENTS, *sorted(sizes.values())[:_LEAST_PARAMETERS]])
    return {name: parameters[name] for name, size in sizes.items() if size <= limit}


def sizes_of(tensors: Iterable[Tensor]) -> Sizes:
    """Return the sum of absolute values of this rank's part of each tensor, or 0 without one."""
    parts = (local_part(tensor) for tensor in tensors)
    with np.errstate(invalid="ignore"):
        return np.array(
            [
                0.0 if part is None else np.abs(widened(values_of(part))).sum(dtype=np.float64)
                for part in parts
            ]
        )


def differ(left: Sizes, right: Sizes) -> bool:
    return not np.array_equal(left, right, equal_nan=True)


def tensors_in(value: Nested) -> Iterator[Tensor]:
    if isinstance(value, paddle.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def sample_of(tensor: Tensor) -> list[float]:
    """Return evenly spaced values of this rank's part."""
    if (part := local_part(tensor)) is None:
        return []
    values = values_of(part).ravel()
    picked = np.linspace(0, values.size - 1, min(values.size, _VALUES_PER_INPUT), dtype=int)
    return [float(number) for number in widened(values[picked]).real]


def has_split_rows(tensor: Tensor) -> bool:
    if not tensor.is_dist():
        return False
    axes = zip(tensor.placements, tensor.process_mesh.shape, strict=False)
    return any(placement.is_shard(0) and size > 1 for placement, size in axes)


def random_state() -> str:
    return hashlib.sha256(pickle.dumps(paddle.get_rng_state())).hexdigest()[:16]


def replicated(tensor: Tensor) -> Tensor:
    """Return the whole tensor, outside the autograd graph. Ranks communicate if it is split."""
    if not tensor.is_dist():
        return tensor.detach()
    with paddle.no_grad():
        placements = [dist.Replicate()] * len(tensor.placements)
        return dist.reshard(tensor.detach(), tensor.process_mesh, placements)
