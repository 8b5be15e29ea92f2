"""Makes Paddle's device API report one GPU for each rank to a user's script.

Paddle's own code calls the same functions to choose CUDA kernels, and still gets the real answers.
"""

import ast
import contextlib
import functools
import os
import re
import resource
import sys
import time
from collections.abc import Callable
from types import FrameType, SimpleNamespace

import paddle
from paddle.base import core

from ampcheck.cpu_half import messages, native, sync_batch_norm
from ampcheck.paddle_types import Function, Place, Tensor

CAPABILITY = (8, 0)  # the first with bf16
_NAME = "CPU, emulating a GPU"
_GPU = re.compile(r"(gpu|cuda)(:\d+|_pinned)?", re.IGNORECASE)
_GPU_FLAG = re.compile(
    r"cu(da|dnn|blas|pti|rand|solver|sparse)|nccl|nvidia|gpu|tf32|cinn|trt|attn|deterministic"
    r"|conv_workspace|gemm_use_half|fast_math|kernel_launch|auto_growth|host_by_name|alloc_event"
)
_FLAG_DEFAULTS = {
    "FLAGS_flash_attn_version": 2,
    "FLAGS_conv_workspace_size_limit": 512,
    "FLAGS_fraction_of_gpu_memory_to_use": 0.92,
    "FLAGS_sync_nccl_allreduce": True,
    **dict.fromkeys(("FLAGS_allow_cinn_ops", "FLAGS_deny_cinn_ops"), ""),
}
_GROUP_SHARDING = "paddle.distributed.fleet.meta_parallel.sharding"
MODULES_THAT_NEED_A_GPU = (
    "paddle.distributed.auto_parallel.static.cluster",
    _GROUP_SHARDING,
    "paddle.distributed.fleet.recompute.recompute_hybrid",
    "paddle.distributed.fleet.utils.hybrid_parallel_util",
    "paddle.distributed.fleet.utils.tensor_fusion_helper",
    "paddle.distributed.sharding",
)
"""These modules of Paddle's raise without a GPU, so they get the emulated answers too."""
_DEVICE_MODULES = ("device", "device.cuda", "cuda")
"""Paddle offers most device functions in each of these, and they call one another."""
_replacements: list[object] = []


class _Event:
    """Ops run in order, so an event is complete once it is recorded."""

    def __init__(self, *_: object, **__: object) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return 1000 * (end_event._seconds - self._seconds)

    def query(self) -> bool:
        return True

    def synchronize(self, *_: object) -> None:
        messages.finish_receives()


class _Stream(_Event):
    wait_event = wait_stream = _Event.synchronize

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event


def install() -> None:
    _map_places_to_cpu()
    _answer_queries()
    _supply_gpu_calls()
    _accept_gpu_flags()
    sync_batch_norm.install()


def _replace_everywhere(path: str, replacement_for: Callable[[Function], object]) -> None:
    """Replace `paddle.<path>`, if this Paddle has it, in every module that imported it by name."""
    *owners, name = path.split(".")
    owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), owners, paddle)
    original = getattr(owner, name, None)
    # One function can have several paths. If it were wrapped twice, the inner wrapper would see the
    # outer one as its caller.
    if original is None or any(original is done for done in _replacements):
        return
    replacement = replacement_for(original)
    _replacements.append(replacement)
    native.replace_in_all_modules(name, original, replacement)
    # paddle.device is a copy of the module in which its functions look up names.
    if (names := paddle.device.get_all_custom_device_type.__globals__).get(name) is original:
        names[name] = replacement


def _gets_emulated_answers(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    if module.startswith(("paddle.device", "paddle.cuda")) and frame.f_back:
        return _gets_emulated_answers(frame.f_back)
    is_script = module.partition(".")[0] not in ("paddle", "ampcheck")
    return is_script or module.startswith(MODULES_THAT_NEED_A_GPU)


def _for_scripts(answer: Function) -> Callable[[Function], object]:
    def replacement_for(original: Function) -> Function:
        def query(*arguments: object, **named: object) -> object:
            is_emulated = _gets_emulated_answers(sys._getframe(1))
            return (answer if is_emulated else original)(*arguments, **named)

        return query

    return replacement_for


def _always(answer: object) -> Function:
    return lambda *_, **__: answer


def _map_places_to_cpu() -> None:
    class CUDAPlace:
        """Constructs a CPUPlace. It is a class because Paddle passes it to isinstance."""

        def __new__(cls, *_: object) -> Place:
            return core.CPUPlace()

    def on_cpu(original: Function) -> Function:
        def convert(device: object = None) -> Place:
            is_gpu = isinstance(device, int) or (isinstance(device, str) and _GPU.fullmatch(device))
            return original("cpu" if is_gpu else device)

        return convert

    def move(tensor: Tensor, *_: object, **__: object) -> Tensor:
        """Return the tensor itself. Group sharding gets a copy, since it frees the original."""
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_GROUP_SHARDING):
            return tensor
        copy = tensor._copy_to(core.CPUPlace(), True)
        copy.stop_gradient, copy.persistable = tensor.stop_gradient, tensor.persistable
        return copy

    paddle.Tensor.cpu = paddle.Tensor.cuda = move
    for place in ("CUDAPlace", "CUDAPinnedPlace"):
        _replace_everywhere(f"base.core.{place}", lambda _: CUDAPlace)
    _replace_everywhere("base.framework._get_paddle_place", on_cpu)
    _replace_everywhere("device._convert_to_place", on_cpu)
    _replace_everywhere("device.set_device", on_cpu)
    _replace_everywhere("cuda.set_device", lambda _: paddle.device.set_device)


def _answer_queries() -> None:
    """Answer the questions by which Paddle's own code chooses between CPU and CUDA kernels."""
    gpu_count = int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))
    gpu = int(os.environ.get("FLAGS_selected_gpus", "0").split(",")[0])  # noqa: SIM112
    properties = SimpleNamespace(
        name=_NAME,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        total_memory=_total_memory(),
        multi_processor_count=1,
    )
    of_devices = {
        "device_count": gpu_count,
        "get_device_capability": CAPABILITY,
        "get_device_name": _NAME,
        "get_device_properties": properties,
    }
    answers = {
        **{
            f"{module}.{name}": answer
            for module in _DEVICE_MODULES
            for name, answer in of_devices.items()
        },
        "base.core.is_compiled_with_cuda": True,
        "base.core.is_compiled_with_nccl": True,
        "base.framework.is_compiled_with_cuda": True,
        "base.framework.cuda_places": [core.CPUPlace()],
        "base.framework.cuda_pinned_places": [core.CPUPlace()],
        "device.get_all_device_type": ["cpu", "gpu"],
        "device.get_available_device": [f"gpu:{number}" for number in range(gpu_count)],
        "device.get_cudnn_version": 8900,
        "version.cuda": "12.0",
        "version.cuda_archs": [10 * CAPABILITY[0] + CAPABILITY[1]],
        "version.cudnn": "8.9.0",
        "version.nccl": str(core.nccl_version()),
    }
    for path, answer in answers.items():
        _replace_everywhere(path, _for_scripts(_always(answer)))
    _replace_everywhere(
        "device.get_device", _for_scripts(lambda input=None: f"gpu:{gpu}" if input is None else gpu)
    )
    _replace_everywhere("get_cuda_rng_state", _for_scripts(paddle.get_rng_state))
    _replace_everywhere("set_cuda_rng_state", _for_scripts(paddle.set_rng_state))
    # A CPU build lacks these altogether.
    paddle.distributed.ParallelEnv._device_id = gpu
    core.get_cuda_device_count = _always(gpu_count)
    core.get_cuda_current_device_id = _always(gpu)
    core.cudnn_version = _always(answers["device.get_cudnn_version"])


def _total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _supply_gpu_calls() -> None:
    """Replace the calls that only raise in a CPU build, whoever makes them."""

    def memory(*_: object, **__: object) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    stream, nothing = _Stream(), _always(None)
    calls: dict[str, object] = {
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), memory),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), memory),
        **dict.fromkeys(("reset_max_memory_allocated", "reset_max_memory_reserved"), nothing),
        **dict.fromkeys(("empty_cache", "ipc_collect", "memory_summary"), nothing),
        **dict.fromkeys(("current_stream", "set_stream"), _always(stream)),
        **dict.fromkeys(("stream_guard", "stream"), _always(contextlib.nullcontext())),
        "is_current_stream_capturing": _always(False),
        "mem_get_info": lambda device=None: (_total_memory() - memory(), _total_memory()),
        "synchronize": lambda device=None: messages.finish_receives(),
        "Event": _Event,
        "Stream": _Stream,
    }
    for name, call in calls.items():
        for module in _DEVICE_MODULES:
            _replace_everywhere(f"{module}.{name}", _always(call))
        # paddle.device takes some of its functions from paddle.device.cuda only in a CUDA build.
        if "memory_" in name or name == "empty_cache":
            vars(paddle.device).setdefault(name, call)
    core.DenseTensor._share_cuda = nothing  # tensor fusion keeps this handle for other processes
    for name in ("start", "stop", "nvtx_push", "nvtx_pop", "enable_record_event"):
        setattr(core, f"nvprof_{name}", nothing)


def _accept_gpu_flags() -> None:
    """Store the flags of CUDA kernels, which a CPU build rejects. They have no effect."""
    gpu_flags: dict[str, object] = {}

    def is_gpu_flag(flag: str) -> bool:
        return bool(_GPU_FLAG.search(flag)) and not core.globals().is_public(flag)

    def value_of(flag: str) -> object:
        if flag in gpu_flags or flag not in os.environ:
            return (_FLAG_DEFAULTS | gpu_flags).get(flag, False)
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(os.environ[flag].capitalize())
        return os.environ[flag]

    def setter_for(original: Function) -> Function:
        def set_flags(flags: object) -> None:
            if isinstance(flags, dict):
                gpu_flags.update(
                    {flag: value for flag, value in flags.items() if is_gpu_flag(flag)}
                )
                for flag in filter(gpu_flags.__contains__, flags):
                    if flag.endswith("_deterministic"):  # the jitter reads these
                        os.environ[flag] = str(flags[flag])
                flags = {flag: value for flag, value in flags.items() if flag not in gpu_flags}
            original(flags)

        return set_flags

    def getter_for(original: Function) -> Function:
        def get_flags(flags: object) -> object:
            if not isinstance(flags, str | list | tuple):
                return original(flags)
            values: dict[str, object] = {}
            for flag in [flags] if isinstance(flags, str) else flags:
                values |= {flag: value_of(flag)} if is_gpu_flag(flag) else original(flag)
            return values

        return get_flags

    _replace_everywhere("base.framework.set_flags", setter_for)
    _replace_everywhere("base.framework.get_flags", getter_for)
