"""What a rank writes to its journal for each trial."""

from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray


class TensorPart(NamedTuple):
    """One rank's part of a tensor, with the dtype, shape and placements that it reports."""

    dtype: str
    shape: list[int]
    placements: list[str]
    local: NDArray[np.number]


class TrialEntry(TypedDict, total=False):
    tensors: dict[str, TensorPart | None]
    """By name, such as "out", "out[1]" or "x.grad". None is a tensor without values."""
    raised: list[str]
    """The pass ("forward" or "backward"), the exception's type, and its message."""
    reference: "TrialEntry"
    """The same call on dense tensors. Rank 0 writes it with the first trial that needs it."""
