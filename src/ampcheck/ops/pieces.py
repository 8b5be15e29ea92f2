"""Cuts an array into what each rank holds, and joins that again. Every mesh axis has two ranks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ampcheck.record.placements import is_partial, join_parts, shard_dim


def piece(values: NDArray[np.number], placements: Sequence[str], rank: int) -> NDArray[np.number]:
    """Return the part of `values` that `rank` holds."""
    for word, side in zip(placements, np.unravel_index(rank, [2] * len(placements)), strict=True):
        if (dim := shard_dim(word)) is not None:
            values = np.array_split(values, 2, dim)[side]
        elif is_partial(word):  # the parts are unequal, so that a wrong rule cannot cancel out
            values = values * side + np.roll(values, 1) * (2 * side - 1)
            values = values * 2 if word == "Pavg" else values
    return values


def local_shape(shape: Sequence[int], placements: Sequence[str], rank: int) -> tuple[int, ...]:
    local = list(shape)
    for axis, word in enumerate(placements):
        if (dim := shard_dim(word)) is not None:
            side = rank >> (len(placements) - 1 - axis) & 1
            local[dim] = (local[dim] + 1 - side) // 2
    return tuple(local)


def joined(
    pieces: Sequence[NDArray[np.float64]], placements: Sequence[str]
) -> list[NDArray[np.float64]]:
    """Return the whole array, once for each set of replicas."""
    if not placements:
        return list(pieces)
    word, half = placements[0], len(pieces) // 2
    first, second = joined(pieces[:half], placements[1:]), joined(pieces[half:], placements[1:])
    if word == "R":
        return first + second
    return [join_parts(pair, word) for pair in zip(first, second, strict=True)]
