"""The GPUs that ranks may use, learnt from NVML so that this process starts no CUDA context."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ampcheck.errors import SetupError
from ampcheck.launch.job import Unavailable

# Below these, auto_cast warns and runs in fp32.
_CAPABILITY_FOR = {"fp16": (7, 0), "bf16": (8, 0)}


@dataclass(frozen=True)
class Gpu:
    label: str
    """Its entry in CUDA_VISIBLE_DEVICES."""
    uuid: str
    name: str
    capability: tuple[int, ...]

    def has(self, dtype: str) -> bool:
        return self.capability >= _CAPABILITY_FOR.get(dtype, ())


def visible_gpus() -> list[Gpu]:
    """In CUDA_VISIBLE_DEVICES's order. Raises SetupError where the driver exists but fails."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and not chosen.strip():
        return []
    cards = _cards()
    if chosen is None:
        return cards
    gpus: list[Gpu] = []
    for label in (label.strip() for label in chosen.split(",")):
        if label.startswith("MIG-") and cards:
            # CUDA shows a process only one such slice, and every card that has them has bf16.
            return gpus or [Gpu(label, label, "MIG instance", _CAPABILITY_FOR["bf16"])]
        found = [
            card
            for index, card in enumerate(cards)
            if label == str(index) or (label.startswith("GPU-") and card.uuid.startswith(label))
        ]
        if len(found) != 1 or any(gpu.uuid == found[0].uuid for gpu in gpus):
            break  # as CUDA does, ignore a wrong entry and all that follow it
        gpus.append(replace(found[0], label=label))
    return gpus


def fit_for(gpus: Sequence[Gpu], ranks: int, dtype: str) -> list[Gpu]:
    """Those of `gpus` that can serve the job. Raises Unavailable if they are too few."""
    needed = f"{ranks} GPU{'s' * (ranks != 1)}"
    if len(gpus) < ranks:
        raise Unavailable(f"needs {needed}, and this machine shows {len(gpus)}")
    fit = [gpu for gpu in gpus if gpu.has(dtype)]
    if len(fit) < ranks:
        lacking = ", ".join(sorted({gpu.name for gpu in gpus if not gpu.has(dtype)}))
        least = ".".join(map(str, _CAPABILITY_FOR[dtype]))
        raise Unavailable(
            f"needs {needed} with {dtype} (compute capability {least}), which {lacking} lacks"
        )
    return fit


def _cards() -> list[Gpu]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        cards = []
        for handle in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
            uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
            cards.append(Gpu(uuid, uuid, name, nvml.nvmlDeviceGetCudaComputeCapability(handle)))
        nvml.nvmlShutdown()
    except nvml.NVMLError_LibraryNotFound:
        return []
    except nvml.NVMLError as error:
        raise SetupError(
            f"cannot list the GPUs: {error}\nRepair the NVIDIA driver, or choose the device cpu."
        ) from error
    return cards
