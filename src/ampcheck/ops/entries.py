"""What a rank writes to its journal for each trial."""

from typing import Any, NamedTuple, TypedDict


class TensorPart(NamedTuple):
    """One rank's part of a tensor, with what that rank says of the whole."""

    dtype: str
    shape: list[int]
    placements: list[str]
    local: Any


class TrialEntry(TypedDict, total=False):
    tensors: dict[str, Any]
    """A TensorPart, or None, for "out", "out[1]", "x.grad" and so on."""
    raised: list[str]
    """The pass ("forward" or "backward"), the exception's type, and its message."""
    reference: "TrialEntry"
    """The same call on dense tensors. Rank 0 writes it with the first trial that needs it."""
