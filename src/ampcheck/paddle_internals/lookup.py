"""Looks up and wraps a private name, with a clear error if this Paddle lacks it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from ampcheck.errors import MissingName

_ABSENT: Any = object()


@contextlib.contextmanager
def noting_missing(missing: dict[str, str], evidence: str) -> Iterator[None]:
    """Continue without `evidence` if a name that it needs is missing, and store the reason."""
    try:
        yield
    except MissingName as error:
        missing[evidence] = str(error)


def private(owner: Any, path: str) -> Any:
    for name in path.split("."):
        if (found := getattr(owner, name, _ABSENT)) is _ABSENT:
            where = getattr(owner, "__name__", type(owner).__name__)
            raise MissingName(
                f"ampcheck needs updating for Paddle {paddle.__version__}, "
                f"which no longer has {where}.{name}"
            )
        owner = found
    return owner


Wrapper = Callable[[Any], Any]
"""Takes a function, and returns its replacement."""


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    setattr(owner, name, wrapper(private(owner, name)))


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    original = private(owner, name)
    setattr(owner, name, wrapper(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def setting(owner: Any, name: str) -> Any:
    """Return the value that an optimizer, scaler or regularizer stored for its argument `name`."""
    return private(owner, f"_{name}")
