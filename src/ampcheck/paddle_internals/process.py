"""Reads and resets the state that Paddle keeps for a whole process."""

import contextlib
import copy
import importlib
from collections.abc import Iterator

import paddle

from ampcheck.errors import MissingName
from ampcheck.paddle_internals.lookup import private, wrapped
from ampcheck.paddle_types import PaddleObject

_GLOBAL_SWITCHES = {
    "paddle.distributed.auto_parallel.auto_dp_utils": "_enable_auto_dp_mode",
    "paddle.distributed.auto_parallel.fully_shard_fusion": "_g_fsdp_context",
}


@contextlib.contextmanager
def restoring_globals() -> Iterator[None]:
    """Undo master_grad, enable_auto_dp, fully_shard and eval(), which outlast their model."""
    state = vars(private(importlib.import_module("paddle.amp.auto_cast"), "amp_global_state")())
    before = {name: copy.copy(value) for name, value in state.items()}
    with contextlib.ExitStack() as stack:
        for module, name in _GLOBAL_SWITCHES.items():
            with contextlib.suppress(ImportError, MissingName):  # then nothing can turn it on
                stack.enter_context(wrapped(importlib.import_module(module), name, lambda x: x))
        try:
            yield
        finally:
            paddle.disable_static()
            paddle.nn.Layer().train()
            paddle.set_grad_enabled(True)  # a backward pass that raises leaves it off
            # A hook that auto_cast has left for the next backward pass belongs to these models.
            (2 * paddle.to_tensor(1.0, stop_gradient=False)).backward()
            state.update(before)


def forget_checkpoint_metadata() -> None:
    """Drop the metadata that a failed load leaves, which the next load would take for its own."""
    with contextlib.suppress(ImportError, MissingName):  # then a load leaves none
        loading = importlib.import_module("paddle.distributed.flex_checkpoint.dcp.load_state_dict")
        private(loading, "_metadata_manager").clear()


def forget_parallel_environment() -> None:
    """Make Paddle read the rank and the world size again, which it otherwise caches."""
    paddle.distributed.parallel._global_parallel_env = None


def host_memory(statistic: str) -> PaddleObject:
    """Read or reset the bytes in tensors: "current_value", "peak_value" or "reset_peak_value"."""
    return private(paddle, f"base.core.host_memory_stat_{statistic}")("Allocated", 0)
