"""Disables only the affected capability when a private name disappears from Paddle.

The capability's public functions then raise. Otherwise they would run without our changes: AMP, for
example, would turn itself off with only a warning.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import paddle

from ampcheck.cpu_half import native
from ampcheck.errors import MissingName


@dataclass(frozen=True)
class Capability:
    name: str
    entry_points: tuple[str, ...]
    """The public functions and methods, under `paddle.`, through which it is used."""
    is_used: Callable[[Mapping[str, object]], bool] = lambda _: True
    """Whether a call with these arguments uses it."""


def _is_enabled(arguments: Mapping[str, object]) -> bool:
    return bool(arguments["enable"]) and arguments.get("level") != "O0"


AUTO_CAST = Capability("auto_cast", ("amp.amp_guard",), _is_enabled)
BFLOAT16 = Capability(
    "bfloat16",
    ("amp.amp_guard",),
    lambda arguments: _is_enabled(arguments) and "bfloat16" in str(arguments["dtype"]),
)
SCALER = Capability("GradScaler", ("amp.AmpScaler.__init__",), _is_enabled)
GROUPS = Capability("process groups", ("distributed.init_parallel_env",))
MESSAGES = Capability(
    "point-to-point messages",
    tuple(f"distributed.{name}" for name in ("send", "recv", "isend", "irecv", "wait")),
)
STATIC = Capability("static graphs", ("distributed.DistModel.__init__",))


@contextlib.contextmanager
def needed_for(capability: Capability) -> Iterator[None]:
    """If the block fails on a missing name, make every later use of `capability` raise."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        message = (
            f"ampcheck needs updating for Paddle {paddle.__version__}: CPU ranks have no "
            f"{capability.name}, because {error}"
        )
        for entry_point in capability.entry_points:
            _disable(entry_point, capability, message)


def _disable(entry_point: str, capability: Capability, message: str) -> None:
    *path, name = entry_point.split(".")
    owner = functools.reduce(getattr, path, paddle)
    original = getattr(owner, name)

    @functools.wraps(original)
    def refuse(*arguments: object, **named: object) -> object:
        call = inspect.signature(original).bind(*arguments, **named)
        call.apply_defaults()
        if capability.is_used(call.arguments):
            raise MissingName(message)
        return original(*arguments, **named)

    setattr(owner, name, refuse)
    native.replace_in_all_modules(name, original, refuse)
