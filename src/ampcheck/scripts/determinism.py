"""Keeps a checked script's kernels deterministic and out of TF32, whatever flags it sets."""

import os

from ampcheck.launch.environment import REPEATABLE_ON_GPU
from ampcheck.paddle_types import Function, PaddleObject
from ampcheck.scripts.wrapping import wrap


def before_import() -> None:
    os.environ.update(REPEATABLE_ON_GPU)


def after_import(paddle: PaddleObject) -> None:
    """Undo what the script has put into the environment, and ignore its later changes."""
    before_import()
    flags = {k: int(v) for k, v in REPEATABLE_ON_GPU.items() if k.startswith("FLAGS_")}
    if paddle.get_device().startswith("gpu"):
        paddle.set_flags(flags)
    wrap(paddle, "set_flags", _set_other_flags)


def _set_other_flags(call: Function, flags: PaddleObject) -> object:
    if isinstance(flags, dict):
        flags = {name: value for name, value in flags.items() if name not in REPEATABLE_ON_GPU}
    return call(flags)
