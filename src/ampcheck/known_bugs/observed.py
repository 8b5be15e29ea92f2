"""The wrong values and exceptions that the known bugs give, for each trial and claim.

observed.json has their fingerprints by bug, and `tools/record_bugs.py` writes it.
"""

import functools
import json
from pathlib import Path

FILE = Path(__file__).with_suffix(".json")
RELEASE = "3.3.1"
"""The one whose ops were recorded."""
UNSUPPORTED = "unsupported"
"""Stands for a bug's id where Paddle refuses a trial."""


@functools.cache
def recorded() -> dict[str, dict[str, list[str]]]:
    return dict(json.loads(FILE.read_bytes()))


def is_recorded(bug: str, name: str, fingerprint: str, tolerance: float) -> bool:
    """Whether the bug is known to give this trial or claim this fingerprint."""
    known = recorded().get(bug, {}).get(name, [])
    return any(_is_same(fingerprint, other, tolerance) for other in known)


def _is_same(first: str, second: str, tolerance: float) -> bool:
    """The texts must be equal, and the numbers within `tolerance` of the largest."""
    (text, _, numbers), (other_text, _, others) = first.partition(" ~ "), second.partition(" ~ ")
    if text != other_text:
        return False
    pairs = [(float(a), float(b)) for a, b in zip(numbers.split(), others.split(), strict=True)]
    return all(abs(a - b) <= tolerance * max(abs(b) for _, b in pairs) + 1e-6 for a, b in pairs)
