"""What a rank writes to its journal for each trial."""

from typing import Any, NamedTuple, TypedDict


class Seen(NamedTuple):
    """One rank's view of a tensor."""

    dtype: str
    shape: list[int]
    placements: list[str]
    local: Any


class Entry(TypedDict, total=False):
    tensors: dict[str, Any]
    """A Seen, or None, for "out", "out[1]", "x.grad" and so on."""
    raised: list[str]
    """The pass ("forward" or "backward"), the exception's type, and its message."""
    reference: "Entry"
    """The same on one rank. Only rank 0 gives it, and only for the first trial that needs it."""
