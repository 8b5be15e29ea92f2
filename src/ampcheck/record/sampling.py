"""Picks the elements that stand for a large tensor.

They form a grid that depends on the whole shape alone. So each rank finds its share without
communicating, the shares join as shards do, and any two runs and layouts pick the same elements.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def sample(part: Any, shape: Sequence[int], region: Sequence[range], limit: int) -> Any:
    """`part` is the `region` of a tensor of `shape`, of which at most `limit` elements are kept."""
    own = [
        picked[(picked >= held.start) & (picked < held.stop)] - held.start
        for picked, held in zip(_grid(tuple(shape), limit), region, strict=True)
    ]
    return part[np.ix_(*own)]


@functools.cache
def _grid(shape: tuple[int, ...], limit: int) -> list[Any]:
    counts = list(shape)
    while math.prod(counts) > limit:
        counts[counts.index(max(counts))] //= 2
    # One from each stretch, so that every shard has some; at random, so that no period hides.
    random = np.random.default_rng(0)
    edges = (
        np.arange(count + 1) * size // count for size, count in zip(shape, counts, strict=True)
    )
    return [random.integers(edge[:-1], edge[1:]) for edge in edges]
