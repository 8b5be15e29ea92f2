"""Short texts that tell one wrong value or exception from another. Numbers follow a "~"."""

import re

import numpy as np
from numpy.typing import ArrayLike

_PLACE = re.compile(r" at \S+:\d+(?=:)|\(at \S+\)|\S+\.(cc|h|cu) \(\d+\):|\[Hint.*")
_LONGEST = 100
_ZERO = 1e-6


def of_values(values: ArrayLike) -> str:
    """Return the count, the norm and two projections, which rounding barely changes."""
    flat = np.ravel(values).astype(float)
    is_finite, places = np.isfinite(flat), np.arange(flat.size)
    count = f"{flat.size} values" + f", {np.sum(~is_finite)} not finite" * (not is_finite.all())
    flat = np.where(is_finite, flat, 0)
    numbers = np.linalg.norm(flat), flat @ np.cos(places**2), flat @ np.sin(places + 1)
    return f"{count} ~ {' '.join(f'{number:.5g}' for number in numbers)}"


def of_error(text: str) -> str:
    """Return an exception's type and the start of its message, without paths and numbers."""
    return " ".join(re.sub(r"\d+", "#", _PLACE.sub("", text)).split())[:_LONGEST]


def agree(found: str, recorded: str, tolerance: float) -> bool:
    """Return whether the texts are equal, and the numbers within `tolerance` of the largest."""
    text, _, numbers = found.partition(" ~ ")
    recorded_text, _, recorded_numbers = recorded.partition(" ~ ")
    if text != recorded_text:
        return False
    actual, expected = (np.array(part.split(), float) for part in (numbers, recorded_numbers))
    limit = tolerance * np.abs(expected).max(initial=0) + _ZERO
    return actual.shape == expected.shape and bool((np.abs(actual - expected) <= limit).all())
