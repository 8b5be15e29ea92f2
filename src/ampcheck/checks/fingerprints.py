"""Short texts that tell one wrong value or exception from another. Numbers follow a "~"."""

import re
from typing import Any

import numpy as np

_PLACE = re.compile(r" at \S+:\d+(?=:)|\(at \S+\)|\S+\.(cc|h|cu) \(\d+\):|\[Hint.*")
_LONGEST = 100


def of_values(values: Any) -> str:
    """The count, the norm and two projections, which rounding barely moves."""
    flat = np.ravel(values).astype(float)
    is_finite, places = np.isfinite(flat), np.arange(flat.size)
    count = f"{flat.size} values" + f", {np.sum(~is_finite)} not finite" * (not is_finite.all())
    flat = np.where(is_finite, flat, 0)
    numbers = np.linalg.norm(flat), flat @ np.cos(places**2), flat @ np.sin(places + 1)
    return f"{count} ~ {' '.join(f'{number:.5g}' for number in numbers)}"


def of_error(text: str) -> str:
    """An exception's type and the start of its message, without places and numbers."""
    return " ".join(re.sub(r"\d+", "#", _PLACE.sub("", text)).split())[:_LONGEST]
