"""Placements as short words, and what each means for splitting and joining arrays.

"R" is replicated. "S0", "S1" and so on are sharded along that dim. "Psum", "Pavg" and so on are
partial: the whole tensor is that reduction of the ranks' values. "Pdisjoint" is a sum in which
each element comes from one rank, as under fleet's sharding.
"""

import itertools
from collections.abc import Sequence

from ampcheck.paddle_types import Array, Placement, Tensor

DISJOINT = "Pdisjoint"
_REDUCING_UFUNCS = {
    DISJOINT: "add",
    "Psum": "add",
    "Pavg": "add",
    "Pmax": "maximum",
    "Pmin": "minimum",
    "Pprod": "multiply",
    "Pany": "logical_or",
    "Pall": "logical_and",
}


def placement_word(placement: Placement) -> str:
    """Return the word for one of Paddle's placement objects."""
    if placement.is_shard():  # if two axes split one dim, the placement has no get_dim
        return f"S{next(filter(placement.is_shard, itertools.count()))}"
    if placement.is_partial():
        return f"P{placement.reduce_type().name.removeprefix('kRed').lower()}"
    return "R"


def placement_words(tensor: Tensor) -> tuple[str, ...]:
    return tuple(map(placement_word, tensor.placements))


def shard_dim(word: str) -> int | None:
    """Return the dim that the placement splits, or None if it splits none."""
    return int(word[1:]) if word.startswith("S") else None


def is_partial(word: str) -> bool:
    return word.startswith("P")


def join_parts(parts: Sequence[Array], word: str, leading_dims: int = 0) -> Array:
    """Join the shards or partial values along one mesh axis. The caller compares replicas.

    `leading_dims` counts the arrays' dims that come before the tensor's own, such as the step.
    """
    import numpy as np  # here, so that collecting tests loads no NumPy

    if (dim := shard_dim(word)) is not None:
        return np.concatenate(parts, leading_dims + dim)
    ufunc = _REDUCING_UFUNCS[word]
    reduced = getattr(np, ufunc).reduce(parts)
    return np.asarray(reduced / len(parts) if word == "Pavg" else reduced)


def placement_source(word: str) -> str:
    """Return the Python expression that makes the placement."""
    if (dim := shard_dim(word)) is not None:
        return f"dist.Shard({dim})"
    special = {"R": "dist.Replicate()", "Psum": "dist.Partial()"}
    return special.get(word, f"dist.Partial(dist.ReduceType.kRed{word[1:].title()})")


def format_placements(words: Sequence[str]) -> str:
    """Return text for a message, such as "[Shard(0), Partial(Avg)]"."""
    names = [placement_source(word).replace("dist.ReduceType.kRed", "") for word in words]
    return f"[{', '.join(name.removeprefix('dist.') for name in names)}]"


def leaves_empty_shard(size: int, ranks: int) -> bool:
    """Paddle rounds a shard's size up, so 6 rows on 4 ranks are split as 2, 2, 2 and 0."""
    return -(-size // ranks) * (ranks - 1) >= size
