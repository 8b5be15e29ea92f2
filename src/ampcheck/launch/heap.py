"""Hides the fork server's objects from the garbage collector, and still finds its functions."""

import gc
from collections import defaultdict
from types import FunctionType, ModuleType

_frozen_functions: dict[int, list[FunctionType]] = defaultdict(list)
"""By the id of their globals."""


def freeze() -> None:
    """Freeze every object, or each rank's first collection would copy every page of the heap."""
    for function in gc.get_objects():
        if type(function) is FunctionType:
            _frozen_functions[id(function.__globals__)].append(function)
    gc.freeze()


def functions_of(module: ModuleType) -> list[FunctionType]:
    """Return the live functions that the module's code has defined, including nested ones."""
    newer = [held for held in gc.get_referrers(vars(module)) if type(held) is FunctionType]
    return [*_frozen_functions[id(vars(module))], *newer]
