"""A call of an op as data: its arguments, with each tensor as its shape and placements.

A placement is a word: "R", "S0", "S1" and so on, or "P" and a reduction, as in "Psum".
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_PACKAGES = {"F": "paddle.nn.functional", "incubate": "paddle.incubate.nn.functional"}


@dataclass(frozen=True)
class Placed:
    shape: tuple[int, ...]
    placements: tuple[str, ...] = ()
    mesh: tuple[int, ...] = ()
    """The size of each axis."""

    def splits(self, *dims: int) -> bool:
        """Whether any of these dims is split; with none given, whether any dim is."""
        wanted = {dim % len(self.shape) for dim in dims if self.shape}
        return any(not dims or dim in wanted for dim, _ in self._cuts())

    def splits_unevenly(self, *dims: int) -> bool:
        wanted = {dim % len(self.shape) for dim in dims if self.shape}
        cuts = [(dim, parts) for dim, parts in self._cuts() if not dims or dim in wanted]
        return any(self.shape[dim] % parts for dim, parts in cuts)

    @property
    def is_partial(self) -> bool:
        return any(word[0] == "P" for word, size in self._axes() if size > 1)

    def _axes(self) -> Iterator[tuple[str, int]]:
        return zip(self.placements, self.mesh, strict=True)

    def _cuts(self) -> list[tuple[int, int]]:
        return [(int(word[1:]), size) for word, size in self._axes() if word[0] == "S" and size > 1]

    def __repr__(self) -> str:
        return f"{list(self.shape)}" + f" as {listed(self.placements)}" * bool(self.placements)


@dataclass(frozen=True)
class OpCall:
    op: str
    """As the sweep names it, such as "linalg.norm" or "F.softmax"."""
    arguments: Sequence[Any]
    named: Mapping[str, Any] = field(default_factory=dict)
    gradient: tuple[str, ...] = ()
    """The placements of the incoming gradient, where they are not simply the output's."""
    expression: str = ""
    """Where the op is not called by its name: the source, whose tensors are the arguments."""

    @property
    def tensors(self) -> list[Placed]:
        return list(_tensors_in([*self.arguments, *self.named.values()]))

    @property
    def x(self) -> Placed:
        return self.tensors[0]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        is_given = position < len(self.arguments)
        return self.arguments[position] if is_given else self.named.get(name, default)

    def __str__(self) -> str:
        if self.expression:
            return f"`{self.expression}` of {', '.join(map(repr, self.arguments))}"
        named = (f"{name}={value!r}" for name, value in self.named.items())
        return f"{api_of(self.op)}({', '.join([*map(repr, self.arguments), *named])})"


def _tensors_in(value: Any) -> Iterator[Placed]:
    if isinstance(value, Placed):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def api_of(op: str) -> str:
    first, dot, rest = op.partition(".")
    return f"{_PACKAGES[first]}{dot}{rest}" if first in _PACKAGES else f"paddle.{op}"


def placement_words(tensor: Any) -> tuple[str, ...]:
    def word(placement: Any) -> str:
        if placement.is_shard():  # of a dim that two axes split, it has no get_dim
            return f"S{next(filter(placement.is_shard, range(tensor.ndim)))}"
        return f"P{placement.reduce_type().name[4:].lower()}" if placement.is_partial() else "R"

    return tuple(map(word, tensor.placements))


def spelled(word: str) -> str:
    """A placement in Paddle's Python."""
    if word[0] == "S":
        return f"dist.Shard({word[1:]})"
    special = {"R": "dist.Replicate()", "Psum": "dist.Partial()"}
    return special.get(word, f"dist.Partial(dist.ReduceType.kRed{word[1:].title()})")


def listed(placements: Sequence[str]) -> str:
    """For a reader."""
    names = [spelled(word).replace("dist.ReduceType.kRed", "") for word in placements]
    return f"[{', '.join(name.removeprefix('dist.') for name in names)}]"
