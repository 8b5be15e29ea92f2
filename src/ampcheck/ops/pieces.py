"""Cuts an array into what each rank holds, and joins that again. Every mesh axis has two ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Psum": np.add,
    "Pavg": lambda first, other: (first + other) / 2,
    "Pmax": np.maximum,
    "Pmin": np.minimum,
    "Pprod": np.multiply,
    "Pany": np.logical_or,
    "Pall": np.logical_and,
}


def piece(values: Any, placements: Sequence[str], rank: int) -> Any:
    for word, side in zip(placements, np.unravel_index(rank, [2] * len(placements)), strict=True):
        if word[0] == "S":
            values = np.array_split(values, 2, int(word[1:]))[side]
        elif word[0] == "P":  # unequal parts, so that a wrong rule cannot cancel
            values = (values * side + np.roll(values, 1) * (2 * side - 1)) * (1 + (word == "Pavg"))
    return values


def local_shape(shape: Sequence[int], placements: Sequence[str], rank: int) -> tuple[int, ...]:
    local = list(shape)
    for axis, word in enumerate(placements):
        if word[0] == "S":
            side = rank >> (len(placements) - 1 - axis) & 1
            local[int(word[1:])] = (local[int(word[1:])] + 1 - side) // 2
    return tuple(local)


def joined(pieces: Sequence[Any], placements: Sequence[str]) -> list[Any]:
    """Return the whole array, once for each set of replicas."""
    if not placements:
        return list(pieces)
    word, half = placements[0], len(pieces) // 2
    first, second = joined(pieces[:half], placements[1:]), joined(pieces[half:], placements[1:])
    if word == "R":
        return first + second
    if word[0] == "S":
        return [np.concatenate(pair, int(word[1:])) for pair in zip(first, second, strict=True)]
    return [_REDUCTIONS[word](*pair) for pair in zip(first, second, strict=True)]
