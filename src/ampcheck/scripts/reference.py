"""Turns a script into its own fp32 reference, at the weights that it had under AMP."""

import inspect
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck import paddle_internals
from ampcheck.paddle_internals import local_part
from ampcheck.record.halves import widened
from ampcheck.record.recorder import dtype_name, is_float

_BYTES_PER_RANK = 1 << 30
_LEAST_STEPS = 8
"""So many are kept of a larger model too, if half of the free disk holds them."""


class WeightStore:
    """Each rank keeps its own part on disk, for as many steps as fit."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder, 0
        self.is_needed = False
        """Whether any of the script's networks has run in half precision."""
        self._disk_share = shutil.disk_usage(folder).free // 2 // dist.get_world_size()

    def save(self, training: int, step: int, tensors: Mapping[str, Any]) -> bool:
        parts = _parts(tensors)
        # Whole sizes, so that all ranks stop at the same step.
        size = sum(
            4 * int(np.prod(tensor.shape)) for tensor in tensors.values() if is_float(tensor)
        )
        limit = max(_BYTES_PER_RANK, self._disk_share * (step < _LEAST_STEPS))
        if self._written and self._written + size > limit:
            return False
        self._written += size
        with self._file(training, step).open("wb") as file:
            for name, part in parts.items():
                np.save(file, np.array(name))
                np.save(file, part.numpy())
        return True

    def put_in(self, training: int, step: int, tensors: Mapping[str, Any]) -> bool:
        if not (path := self._file(training, step)).exists():
            return False
        parts, size = _parts(tensors), path.stat().st_size
        with path.open("rb") as file, paddle.no_grad():
            while file.tell() < size:
                part, values = parts.get(str(np.load(file))), widened(np.load(file))
                if part is not None and list(values.shape) == list(part.shape):
                    paddle.assign(paddle.to_tensor(values).astype(part.dtype), part)
        return True

    def _file(self, training: int, step: int) -> Path:
        return self._folder / f"weights-{training}-{step}-rank{dist.get_rank()}"


def force_amp_off() -> None:
    """The scaler stays on, at a scale of 1, since scripts read its fields."""

    def undecorated(_: Any) -> Any:
        def decorate(models: Any, optimizers: Any = None, *_: Any, **__: Any) -> Any:
            return models if optimizers is None else (models, optimizers)

        return decorate

    paddle_internals.wrap_auto_cast(_with_arguments(enable=False))
    paddle_internals.wrap_decorate(undecorated)
    constant = _with_arguments(init_loss_scaling=1.0, incr_every_n_steps=2**31 - 1)
    paddle.amp.AmpScaler.__init__ = constant(paddle.amp.AmpScaler.__init__)
    set_default_dtype = paddle.set_default_dtype
    paddle.set_default_dtype = lambda dtype: set_default_dtype(
        "float32" if "float16" in str(dtype) else dtype
    )


def widen(roots: list[Any]) -> None:
    """For a network that the script casts by hand."""
    for root in roots:
        if any(dtype_name(parameter) in ("fp16", "bf16") for parameter in root.parameters()):
            root.to(dtype="float32")


def _with_arguments(**forced: Any) -> Callable[[Any], Any]:
    def wrapper(function: Any) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            given = inspect.signature(function).bind(*arguments, **options).arguments
            return function(**{**given, **forced})

        return call

    return wrapper


def _parts(tensors: Mapping[str, Any]) -> dict[str, Any]:
    parts = {name: local_part(tensor) for name, tensor in tensors.items() if is_float(tensor)}
    return {name: part for name, part in parts.items() if part is not None}
