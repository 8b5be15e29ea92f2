"""Helpers for the messages that users read."""

import difflib
import sys
from collections.abc import Iterable


def notify(message: str) -> None:
    """Print to stderr, since stdout may be JSON or a script's own output."""
    print(message, file=sys.stderr, flush=True)


def plural(count: int, noun: str) -> str:
    """Return a text such as "1 rank" or "2 ranks"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def did_you_mean(word: str, names: Iterable[str]) -> str:
    """Return " Did you mean NAME?" for the name nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""
