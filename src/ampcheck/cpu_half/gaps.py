"""What happens when Paddle drops a private name: only what needs it stops working.

The feature's public functions then raise. Left alone they would run without our changes, and AMP,
for one, would switch itself off with no more than a warning.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import paddle


class MissingName(RuntimeError):
    """Not a SetupError, which would end the whole run."""


@dataclass(frozen=True)
class Feature:
    name: str
    doors: tuple[str, ...]
    """The public functions and methods, under `paddle.`, through which it is used."""
    is_used: Callable[[Mapping[str, Any]], bool] = lambda _: True
    """Whether a call with these arguments uses it."""


def _is_enabled(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments["enable"]) and arguments.get("level") != "O0"


AUTO_CAST = Feature("auto_cast", ("amp.amp_guard",), _is_enabled)
BFLOAT16 = Feature(
    "bfloat16",
    ("amp.amp_guard",),
    lambda arguments: _is_enabled(arguments) and "bfloat16" in str(arguments["dtype"]),
)
SCALER = Feature("GradScaler", ("amp.AmpScaler.__init__",), _is_enabled)
GROUPS = Feature("process groups", ("distributed.init_parallel_env",))
MESSAGES = Feature(
    "point-to-point messages",
    tuple(f"distributed.{name}" for name in ("send", "recv", "isend", "irecv", "wait")),
)
STATIC = Feature("static graphs", ("distributed.DistModel.__init__",))


@contextlib.contextmanager
def needed_for(feature: Feature) -> Iterator[None]:
    """If the block meets a missing name, `feature` will say so to whoever uses it."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        message = (
            f"ampcheck needs updating for Paddle {paddle.__version__}: CPU ranks have no "
            f"{feature.name}, because {error}"
        )
        for door in feature.doors:
            _close(door, feature.is_used, message)


def _close(door: str, is_used: Callable[[Mapping[str, Any]], bool], message: str) -> None:
    *path, name = door.split(".")
    owner = functools.reduce(getattr, path, paddle)
    original = getattr(owner, name)

    @functools.wraps(original)
    def refuse(*arguments: Any, **named: Any) -> Any:
        call = inspect.signature(original).bind(*arguments, **named)
        call.apply_defaults()
        if is_used(call.arguments):
            raise MissingName(message)
        return original(*arguments, **named)

    setattr(owner, name, refuse)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("paddle.") and vars(module).get(name) is original:
            setattr(module, name, refuse)
