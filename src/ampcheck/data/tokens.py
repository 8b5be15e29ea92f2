"""A file of tokens, its two splits, and random windows of them."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ampcheck.cases.recipe import TokenFile
from ampcheck.errors import UsageError

Split = Literal["train", "validation"]


def stored_dtype(name: str) -> np.dtype[np.integer]:
    return np.dtype(name).newbyteorder("<")


def token_windows(
    tokens: TokenFile,
    split: Split,
    validation_fraction: float,
    rng: np.random.Generator,
    rows: int,
    length: int,
) -> NDArray[np.int64]:
    """Draw `rows` runs of `length` tokens, each wholly inside the split."""
    begin, end = _split_range(tokens, split, validation_fraction, length)
    starts = rng.integers(begin, end - length, size=rows, endpoint=True)
    # Map the file anew for each batch, so that touched pages do not accumulate in a long run.
    try:
        mapped = np.memmap(tokens.path, stored_dtype(tokens.dtype), "r", shape=(tokens.count,))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"the token file {tokens.path} was removed or cut short during the run ({error}). "
            "Run again, and leave the data as it is until the run ends."
        ) from error
    return np.array(mapped[starts[:, None] + np.arange(length)], dtype=np.int64)


def _split_range(tokens: TokenFile, split: Split, fraction: float, length: int) -> tuple[int, int]:
    boundary = tokens.count - round(tokens.count * fraction)
    begin, end = {"train": (0, boundary), "validation": (boundary, tokens.count)}[split]
    if end - begin < length:
        raise UsageError(
            f"the data is too small: with validation_fraction={fraction}, its {tokens.count} "
            f"tokens leave {end - begin} for the {split} split, and one sequence takes {length}. "
            "Use a longer file, or change validation_fraction under [tool.ampcheck]."
        )
    return begin, end
