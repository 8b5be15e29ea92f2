"""Makes Paddle's device API report one GPU for each rank to a user's script.

Paddle's own code calls the same functions to choose CUDA kernels, and still gets the real answers.
"""

import functools
import os
import re
import resource
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.base import core

from ampcheck.cpu_half import messages, native

CAPABILITY = (8, 0)  # the first with bf16
_NAME = "CPU, emulating a GPU"
_GPU = re.compile(r"(gpu|cuda)(:\d+|_pinned)?", re.IGNORECASE)
_GPU_FLAG = re.compile(r"cud(a|nn)|cublas|nccl|gpu|tf32|deterministic|conv_workspace|gemm_use_half")
# These modules raise if there is no GPU, so they get the emulated answers too.
_MODULES_THAT_NEED_A_GPU = (
    "paddle.distributed.auto_parallel.static.cluster",
    "paddle.distributed.fleet.utils.hybrid_parallel_util",
)
_replacements: list[Any] = []


def install() -> None:
    _map_places_to_cpu()
    _answer_queries()
    _accept_gpu_flags()
    for name in ("synchronize", "cuda.synchronize"):
        _replace_everywhere(
            f"device.{name}", lambda _: lambda device=None: messages.finish_receives()
        )


def _replace_everywhere(path: str, replacement_for: Callable[[Any], Any]) -> None:
    """Replace `paddle.<path>`, if this Paddle has it, in every module that imported it by name."""
    *owners, name = path.split(".")
    original = getattr(functools.reduce(getattr, owners, paddle), name, None)
    # One function can have several paths. If it were wrapped twice, the inner wrapper would see the
    # outer one as its caller.
    if original is None or any(original is done for done in _replacements):
        return
    replacement = replacement_for(original)
    _replacements.append(replacement)
    native.replace_in_all_modules(name, original, replacement)


def _for_scripts(answer: Callable[..., Any]) -> Callable[[Any], Any]:
    def replacement_for(original: Any) -> Any:
        def query(*arguments: Any, **named: Any) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            is_paddle = (
                caller.partition(".")[0] == "paddle" and caller not in _MODULES_THAT_NEED_A_GPU
            )
            return (original if is_paddle else answer)(*arguments, **named)

        return query

    return replacement_for


def _map_places_to_cpu() -> None:
    class CUDAPlace:
        """Constructs a CPUPlace. It is a class because Paddle passes it to isinstance."""

        def __new__(cls, *_: Any) -> Any:
            return core.CPUPlace()

    def on_cpu(original: Any) -> Any:
        def convert(device: Any = None) -> Any:
            is_gpu = isinstance(device, int) or (isinstance(device, str) and _GPU.fullmatch(device))
            return original("cpu" if is_gpu else device)

        return convert

    for place in ("CUDAPlace", "CUDAPinnedPlace"):
        _replace_everywhere(f"base.core.{place}", lambda _: CUDAPlace)
    _replace_everywhere("base.framework._get_paddle_place", on_cpu)
    _replace_everywhere("device._convert_to_place", on_cpu)
    _replace_everywhere("device.set_device", on_cpu)


def _answer_queries() -> None:
    def memory(*_: Any, **__: Any) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    def always(answer: Any) -> Callable[..., Any]:
        return lambda *_, **__: answer

    properties = SimpleNamespace(
        name=_NAME,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        multi_processor_count=1,
    )
    gpu_count = int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))
    cuda_answers = {
        "device_count": always(gpu_count),
        "get_device_capability": always(CAPABILITY),
        "get_device_name": always(_NAME),
        "get_device_properties": always(properties),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), memory),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), memory),
        **dict.fromkeys(("reset_max_memory_allocated", "reset_max_memory_reserved"), always(None)),
        "empty_cache": always(None),
    }
    answers: dict[str, Callable[..., Any]] = {
        **{f"device.cuda.{name}": answer for name, answer in cuda_answers.items()},
        **{f"device.{name}": answer for name, answer in cuda_answers.items()},
        "base.core.is_compiled_with_cuda": always(True),
        "base.core.get_cuda_device_count": always(gpu_count),
        "base.framework.is_compiled_with_cuda": always(True),
        "device.is_compiled_with_cuda": always(True),
        "device.get_device": always(f"gpu:{os.environ.get('FLAGS_selected_gpus', '0')}"),  # noqa: SIM112
        "get_cuda_rng_state": paddle.get_rng_state,
        "set_cuda_rng_state": paddle.set_rng_state,
        "version.cuda": always("12.0"),
    }
    for path, answer in answers.items():
        _replace_everywhere(path, _for_scripts(answer))
    # A CPU build lacks this one altogether.
    if not hasattr(core, "get_cuda_device_count"):
        core.get_cuda_device_count = always(gpu_count)


def _accept_gpu_flags() -> None:
    """Store the flags of CUDA kernels, which a CPU build rejects. They have no effect."""
    gpu_flags: dict[str, Any] = {}

    def is_gpu_flag(flag: str) -> bool:
        return bool(_GPU_FLAG.search(flag)) and not core.globals().is_public(flag)

    def setter_for(original: Any) -> Any:
        def set_flags(flags: Any) -> None:
            if isinstance(flags, dict):
                gpu_flags.update(
                    {flag: value for flag, value in flags.items() if is_gpu_flag(flag)}
                )
                flags = {flag: value for flag, value in flags.items() if flag not in gpu_flags}
            original(flags)

        return set_flags

    def getter_for(original: Any) -> Any:
        def get_flags(flags: Any) -> Any:
            if not isinstance(flags, str | list | tuple):
                return original(flags)
            values: dict[str, Any] = {}
            for flag in [flags] if isinstance(flags, str) else flags:
                values |= (
                    {flag: gpu_flags.get(flag, False)} if is_gpu_flag(flag) else original(flag)
                )
            return values

        return get_flags

    _replace_everywhere("base.framework.set_flags", setter_for)
    _replace_everywhere("base.framework.get_flags", getter_for)
