"""Looks up and wraps a private name, with a clear error if this Paddle lacks it."""

import contextlib
from collections.abc import Callable, Iterator

import paddle

from ampcheck.errors import MissingName
from ampcheck.paddle_types import PaddleObject

_ABSENT: object = object()


@contextlib.contextmanager
def noting_missing(missing: dict[str, str], evidence: str) -> Iterator[None]:
    """Continue without `evidence` if a name that it needs is missing, and store the reason."""
    try:
        yield
    except MissingName as error:
        missing[evidence] = str(error)


def private(owner: object, path: str) -> PaddleObject:
    for name in path.split("."):
        if (found := getattr(owner, name, _ABSENT)) is _ABSENT:
            where = getattr(owner, "__name__", type(owner).__name__)
            raise MissingName(
                f"ampcheck needs updating for Paddle {paddle.__version__}, "
                f"which no longer has {where}.{name}"
            )
        owner = found
    return owner


Wrapper = Callable[[PaddleObject], PaddleObject]
"""Takes a function, and returns its replacement."""


def wrap(owner: object, name: str, wrapper: Wrapper) -> None:
    setattr(owner, name, wrapper(private(owner, name)))


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrapper: Wrapper) -> Iterator[None]:
    original = private(owner, name)
    setattr(owner, name, wrapper(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def setting(owner: object, name: str) -> PaddleObject:
    """Return the value that an optimizer, scaler or regularizer stored for its argument `name`."""
    return private(owner, f"_{name}")
