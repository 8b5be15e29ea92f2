"""The signs of the ops' bugs, and the functions that their conditions may call."""

import functools
import re
import runpy
from collections.abc import Callable, Iterable
from typing import cast

import msgspec

from ampcheck.own_suite import known_bugs_folder
from ampcheck.record.op_calls import OpCall

_NEVER_A_BUG = ("refused", "reference", "empty")


class OpSign(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An `[[op_signs]]` table of a bug.toml. docs/ops.md explains the keys."""

    bug: str
    ops: tuple[str, ...] = ()
    when: str = "True"
    shows: tuple[str, ...] = ()
    is_fatal: bool = False
    reads_stray_memory: bool = False
    versions: str = ""

    def hits(self, call: OpCall) -> bool:
        if self.ops and call.op not in self.ops:
            return False
        tensors = call.tensors
        x = tensors[0] if tensors else None
        return bool(_condition(self.bug, self.when)(call, tensors, x, call.gradient))

    def explains(self, call: OpCall, kind: str, where: str) -> bool:
        is_own_kind = self.is_fatal or f"{where}/{kind}" in self.shows
        return is_own_kind and kind not in _NEVER_A_BUG and self.hits(call)

    def varies_in(self, kind: str, where: str) -> bool:
        """Return whether this kind of fault differs from run to run, and so has no record."""
        if self.is_fatal:
            return kind in ("died", "hung")
        return self.reads_stray_memory and (where, kind) == ("backward", "value")


@functools.cache
def _condition(bug: str, expression: str) -> Callable[..., object]:
    """Compile `when`. It may call this module's functions and those of the bug's conditions.py."""
    functions = dict(globals())
    if (file := known_bugs_folder() / bug / "conditions.py").exists():
        functions |= runpy.run_path(str(file))
    code = compile(f"lambda call, tensors, x, gradient: ({expression})", f"<{bug}>", "eval")
    return cast(Callable[..., object], eval(code, functions))


def placements(call: OpCall) -> list[str]:
    """Return the placements of the inputs and of the gradient, and the target of a reshard."""
    target = [f"S{dim}" for dim in re.findall(r"Shard\((\d)\)", call.expression)]
    inputs = [word for tensor in call.tensors for word in tensor.placements]
    return [*inputs, *call.gradient, *target]


def is_split(call: OpCall) -> bool:
    return any(word[0] == "S" for word in placements(call))


def is_uneven(call: OpCall) -> bool:
    return any(tensor.splits_unevenly() for tensor in call.tensors)


def gradient_splits(call: OpCall, first_dim: int = 0) -> bool:
    """Return whether the incoming gradient is split along `first_dim` or a later dim."""
    return any(word[0] == "S" and int(word[1:]) >= first_dim for word in call.gradient)


def may_move_gradient(call: OpCall) -> bool:
    """Return whether the incoming gradient may be split differently from the output."""
    return bool(call.gradient) and is_split(call)


def axes(call: OpCall, position: int, default: int | None = None) -> list[int]:
    """Return the argument `axis` as a list, which is empty for all axes."""
    axis = call.argument(position, "axis", default)
    if isinstance(axis, Iterable):
        return list(axis)
    return [] if axis is None else [axis]


def channel_dim(call: OpCall) -> int:
    return len(call.x.shape) - 1 if str(call.named.get("data_format")).endswith("C") else 1
