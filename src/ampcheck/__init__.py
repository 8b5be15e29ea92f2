"""Tests mixed precision under PaddlePaddle's auto-parallel, with or without GPUs.

pytest imports this package in every project that has it installed, so nothing loads until used.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ampcheck.errors import AmpcheckError
    from ampcheck.models.api import BuildOptions, Model, Plan
    from ampcheck.models.user_suite import suite

__all__ = ["AmpcheckError", "BuildOptions", "Model", "Plan", "suite"]

_HOMES = {"AmpcheckError": "errors", "suite": "models.user_suite"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'ampcheck' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ampcheck.{_HOMES.get(name, 'models.api')}"), name)
