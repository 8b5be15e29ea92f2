"""Saves and loads the network's and the optimizer's state dicts as a distributed checkpoint."""

from collections.abc import Callable
from pathlib import Path

import paddle
import paddle.distributed as dist

from ampcheck.paddle_internals.optimizers import create_accumulators
from ampcheck.paddle_types import DType, Nested, Tensor
from ampcheck.train.dygraph import DygraphTrainer

StateDict = dict[str, Nested]
_SCHEDULER = "LR_Scheduler"


def save(trainer: DygraphTrainer, path: Path) -> StateDict:
    """Save the tensors, and return the rest of what `load` needs, which is not tensors."""
    optimizer = dict(trainer.optimizer.state_dict())
    scheduler = optimizer.pop(_SCHEDULER, None)
    state = {"model": trainer.network.state_dict(), "optimizer": optimizer}
    dist.save_state_dict(_as_stored(trainer, state), str(path))
    forms = _mapped(optimizer, lambda t: (t.name, t.shape, t.dtype.name.lower()))
    return {"scheduler": scheduler, "optimizer": forms}


def load(trainer: DygraphTrainer, path: Path, contents: StateDict) -> None:
    if trainer.case.has("setstate"):
        _load_through_set_state_dict(trainer, path, contents)
        return
    optimizer = _optimizer_tensors(trainer) if contents["optimizer"] else {}
    _fill(trainer, path, contents, trainer.network.state_dict(), optimizer)
    if trainer.schedule:
        trainer.schedule.set_state_dict(contents["scheduler"])


def _load_through_set_state_dict(trainer: DygraphTrainer, path: Path, contents: StateDict) -> None:
    """Load into new tensors, so that the live ones can be changed only by set_state_dict."""
    if _is_sharded(trainer) and contents["optimizer"]:
        live = _optimizer_tensors(trainer)
        optimizer = _mapped(live, _zeros_like, contents["optimizer"], keeps_rest=True)
    else:  # a plain optimizer keeps the values aside until it creates its state
        optimizer = _mapped(contents["optimizer"], lambda form: _zeros(*form))
    model = _mapped(trainer.network.state_dict(), _zeros_like)
    _fill(trainer, path, contents, model, optimizer)
    trainer.network.set_state_dict(model)
    trainer.optimizer.set_state_dict({**optimizer, _SCHEDULER: contents["scheduler"]})
    if optimizer and not _is_sharded(trainer):
        _create_optimizer_state(trainer)


def _fill(
    trainer: DygraphTrainer,
    path: Path,
    contents: StateDict,
    model: StateDict,
    optimizer: StateDict,
) -> None:
    """Load the saved tensors. A parameter that never had a gradient has no optimizer state."""
    saved = _mapped(optimizer, lambda tensor: tensor, contents["optimizer"])
    state = {"model": model, "optimizer": saved}
    dist.load_state_dict(_as_stored(trainer, state), str(path))


def _is_sharded(trainer: DygraphTrainer) -> bool:
    return trainer.optimizer is not trainer.inner_optimizer


def _optimizer_tensors(trainer: DygraphTrainer) -> StateDict:
    """Return the optimizer's tensors. Only a sharded optimizer creates them on request."""
    if not _is_sharded(trainer):
        _create_optimizer_state(trainer)
    state = dict(trainer.optimizer.state_dict())
    state.pop(_SCHEDULER, None)
    return state


def _create_optimizer_state(trainer: DygraphTrainer) -> None:
    """Create the optimizer's state before its first step, as PaddleNLP's auto trainer does."""
    trained = [p for p in trainer.parameters.values() if not p.stop_gradient]
    create_accumulators(trainer.optimizer, trained)


def _as_stored(trainer: DygraphTrainer, state: StateDict) -> StateDict:
    return state if trainer.case.has("onedict") else _flattened(state)


def _flattened(state: StateDict, prefix: str = "") -> StateDict:
    flat = {}
    for key, value in state.items():
        is_nested = isinstance(value, dict)
        flat.update(_flattened(value, f"{prefix}{key}.") if is_nested else {prefix + key: value})
    return flat


def _mapped(
    state: StateDict,
    change: Callable[[Nested], Nested],
    among: StateDict | None = None,
    keeps_rest: bool = False,
) -> StateDict:
    """Change the entries that `among` has too, or all. The rest are dropped, or kept."""
    among = state if among is None else among
    changed = {
        key: _mapped(value, change, among[key], keeps_rest)
        if isinstance(value, dict)
        else change(value)
        for key, value in state.items()
        if key in among
    }
    return state | changed if keeps_rest else changed


def _zeros(name: str, shape: list[int], dtype: DType) -> Tensor:
    tensor = paddle.zeros(shape, dtype)
    tensor.name = name  # the optimizer finds a master weight's moments by its name
    return tensor


def _zeros_like(tensor: Tensor) -> Tensor:
    zeros = paddle.zeros(tensor.shape, tensor.dtype)
    if tensor.is_dist():
        zeros = dist.shard_tensor(zeros, tensor.process_mesh, tensor.placements)
    zeros.name = tensor.name
    return zeros
