"""Lists the GPUs through NVML, so that this process creates no CUDA context."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ampcheck.errors import SetupError
from ampcheck.launch.job import Unavailable
from ampcheck.text import plural

# Below these, auto_cast warns and runs in fp32, and flash attention raises.
_MIN_CAPABILITY = {"fp16": (7, 0), "bf16": (8, 0), "flash attention": (8, 0)}


@dataclass(frozen=True)
class Gpu:
    label: str
    """Its entry in CUDA_VISIBLE_DEVICES."""
    uuid: str
    name: str
    capability: tuple[int, ...]

    def has(self, need: str) -> bool:
        return self.capability >= _MIN_CAPABILITY.get(need, ())


def visible_gpus() -> list[Gpu]:
    """Return the GPUs in CUDA_VISIBLE_DEVICES's order. Raise SetupError if the driver is broken."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and not chosen.strip():
        return []
    installed = _all_gpus()
    if chosen is None:
        return installed
    gpus: list[Gpu] = []
    for label in (label.strip() for label in chosen.split(",")):
        if label.startswith("MIG-") and installed:
            # CUDA shows a process only one MIG instance, and every GPU with MIG has bf16.
            return gpus or [Gpu(label, label, "MIG instance", _MIN_CAPABILITY["bf16"])]
        found = [
            candidate
            for index, candidate in enumerate(installed)
            if label == str(index)
            or (label.startswith("GPU-") and candidate.uuid.startswith(label))
        ]
        if len(found) != 1 or any(gpu.uuid == found[0].uuid for gpu in gpus):
            break  # as CUDA does, ignore a wrong entry and all that follow it
        gpus.append(replace(found[0], label=label))
    return gpus


def usable_gpus(gpus: Sequence[Gpu], ranks: int, needs: Collection[str]) -> list[Gpu]:
    """Return the GPUs that meet `needs`. Raise Unavailable if there are fewer than `ranks`."""
    need = max(sorted(needs), key=lambda need: _MIN_CAPABILITY.get(need, ()), default="")
    needed = plural(ranks, "GPU")
    if len(gpus) < ranks:
        raise Unavailable(f"needs {needed}, and this machine shows {len(gpus)}")
    usable = [gpu for gpu in gpus if gpu.has(need)]
    if len(usable) < ranks:
        lacking = ", ".join(sorted({gpu.name for gpu in gpus if not gpu.has(need)}))
        least = ".".join(map(str, _MIN_CAPABILITY[need]))
        raise Unavailable(
            f"needs {needed} with {need} (compute capability {least}), which {lacking} lacks"
        )
    return usable


def _all_gpus() -> list[Gpu]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        installed = []
        for handle in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
            uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
            installed.append(Gpu(uuid, uuid, name, nvml.nvmlDeviceGetCudaComputeCapability(handle)))
        nvml.nvmlShutdown()
    except nvml.NVMLError_LibraryNotFound:
        return []
    except nvml.NVMLError as error:
        raise SetupError(
            f"cannot list the GPUs: {error}\nRepair the NVIDIA driver, or choose the device cpu."
        ) from error
    return installed
