"""Reduces a large tensor to a sample of its elements and a sketch of all of them.

Both depend only on the whole shape. So each rank finds its share without communicating, and the
results of any two runs and layouts can be compared.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ampcheck.paddle_types import Array

_SUMS = 509
"""A prime, so that the sums do not line up with a tensor's rows."""
_ROWS_IN_CACHE = 64


def sketch_role(role: str) -> str:
    return f"sketch of {role}"


def largest_role(rank: int, when: str, role: str) -> str:
    return f"{when} {role} where the gradient of rank {rank} is largest"


def sketch(part: Array, shape: Sequence[int], region: Sequence[range]) -> tuple[Array, int]:
    """Return randomly weighted sums that cover each element once, and the terms in each sum.

    A sketch is linear and roughly keeps norms. So the sketches of shards add up to that of the
    whole tensor, and an error in a few elements, which a sample could miss, keeps its size.
    """
    size = math.prod(shape)
    terms = -(-size // _SUMS)
    whole, sums = part, np.zeros(_SUMS)
    if part.size < size:
        whole = np.zeros(shape, part.dtype)
        whole[tuple(slice(held.start, held.stop) for held in region)] = part
    with np.errstate(invalid="ignore"):
        for first, rows in _blocks(whole):
            sums += _weights(terms)[first : first + len(rows)] @ rows
    return sums, terms


def sum_of_squares(values: Array) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        return float(sum(np.einsum("ij,ij", rows, rows) for _, rows in _blocks(values)))


def _blocks(values: Array) -> Iterator[tuple[int, Array]]:
    """Yield the values as rows of float64, padded with zeros, each block with its first row."""
    flat = values.ravel()
    for start in range(0, flat.size, _ROWS_IN_CACHE * _SUMS):
        block = flat[start : start + _ROWS_IN_CACHE * _SUMS].astype(np.float64)
        if missing := -block.size % _SUMS:
            block = np.concatenate([block, np.zeros(missing)])
        yield start // _SUMS, block.reshape(-1, _SUMS)


@functools.cache
def _weights(terms: int) -> Array:
    """Return distinct weights whose sum is about their norm, so equal elements do not cancel."""
    random = np.random.default_rng(0)
    signs = np.where(random.permutation(terms) < (terms + math.sqrt(terms)) / 2, 1, -1)
    return np.asarray(signs * random.uniform(0.75, 1.25, terms), np.float32).astype(np.float64)


def sample(part: Array, shape: Sequence[int], region: Sequence[range], limit: int) -> Array:
    """Return this part's share of a sample of at most `limit` elements of the whole tensor.

    `part` is the `region` of a tensor of `shape`. The sampled elements form a grid, so the ranks'
    samples can be joined like shards.
    """
    own = [
        picked[(picked >= held.start) & (picked < held.stop)] - held.start
        for picked, held in zip(_grid(tuple(shape), limit), region, strict=True)
    ]
    return np.asarray(part[np.ix_(*own)])


@functools.cache
def _grid(shape: tuple[int, ...], limit: int) -> list[Array]:
    counts = list(shape)
    while math.prod(counts) > limit:
        counts[counts.index(max(counts))] //= 2
    # One index per interval reaches every shard. A random one cannot miss a periodic error.
    random = np.random.default_rng(0)
    edges = (
        np.arange(count + 1) * size // count for size, count in zip(shape, counts, strict=True)
    )
    return [random.integers(edge[:-1], edge[1:]) for edge in edges]
