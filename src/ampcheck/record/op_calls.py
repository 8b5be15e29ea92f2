"""A call of an op as data: its arguments, with each tensor reduced to its shape and placements."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ampcheck.paddle_types import PaddleObject
from ampcheck.record.placements import format_placements, is_partial, shard_dim

_PACKAGES = {"F": "paddle.nn.functional", "incubate": "paddle.incubate.nn.functional"}


@dataclass(frozen=True)
class Placed:
    """A tensor without its values."""

    shape: tuple[int, ...]
    placements: tuple[str, ...] = ()
    mesh: tuple[int, ...] = ()
    """The size of each mesh axis."""

    def splits(self, *dims: int) -> bool:
        """Return whether any of these dims is split. With none given, any dim counts."""
        wanted = {dim % len(self.shape) for dim in dims if self.shape}
        return any(not dims or dim in wanted for dim, _ in self._split_dims())

    def splits_unevenly(self, *dims: int) -> bool:
        wanted = {dim % len(self.shape) for dim in dims if self.shape}
        splits = [(dim, parts) for dim, parts in self._split_dims() if not dims or dim in wanted]
        return any(self.shape[dim] % parts for dim, parts in splits)

    @property
    def is_partial(self) -> bool:
        return any(is_partial(word) for word, size in self._axes() if size > 1)

    def _axes(self) -> Iterator[tuple[str, int]]:
        return zip(self.placements, self.mesh, strict=True)

    def _split_dims(self) -> list[tuple[int, int]]:
        """Return each dim that is split, with its number of parts."""
        dims = ((shard_dim(word), size) for word, size in self._axes() if size > 1)
        return [(dim, size) for dim, size in dims if dim is not None]

    def __repr__(self) -> str:
        shape = str(list(self.shape))
        return f"{shape} as {format_placements(self.placements)}" if self.placements else shape


@dataclass(frozen=True)
class OpCall:
    op: str
    """As the sweep names it, such as "linalg.norm" or "F.softmax"."""
    arguments: Sequence[PaddleObject]
    named: Mapping[str, PaddleObject] = field(default_factory=dict)
    gradient: tuple[str, ...] = ()
    """The placements of the incoming gradient, where they are not simply the output's."""
    expression: str = ""
    """The Python source, for an op that is not called by its name."""

    @property
    def tensors(self) -> list[Placed]:
        return list(_tensors_in([*self.arguments, *self.named.values()]))

    @property
    def x(self) -> Placed:
        return self.tensors[0]

    def argument(self, position: int, name: str, default: PaddleObject = None) -> PaddleObject:
        is_given = position < len(self.arguments)
        return self.arguments[position] if is_given else self.named.get(name, default)

    def __str__(self) -> str:
        if self.expression:
            return f"`{self.expression}` of {', '.join(map(repr, self.arguments))}"
        named = (f"{name}={value!r}" for name, value in self.named.items())
        return f"{api_of(self.op)}({', '.join([*map(repr, self.arguments), *named])})"


def _tensors_in(value: PaddleObject) -> Iterator[Placed]:
    if isinstance(value, Placed):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def api_of(op: str) -> str:
    first, dot, rest = op.partition(".")
    return f"{_PACKAGES[first]}{dot}{rest}" if first in _PACKAGES else f"paddle.{op}"
