"""The GPUs that ranks may use, learnt from nvidia-smi so that this process starts no driver."""

import csv
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from ampcheck.errors import SetupError
from ampcheck.launch.job import Unavailable

# Below these, auto_cast warns and runs in fp32.
_CAPABILITY_FOR = {"fp16": (7, 0), "bf16": (8, 0)}
_SECONDS_TO_ANSWER = 60


@dataclass(frozen=True)
class Gpu:
    label: str
    """Its entry in CUDA_VISIBLE_DEVICES."""
    uuid: str
    name: str
    capability: tuple[int, ...] | None
    """None where the driver is too old to say."""

    def has(self, dtype: str) -> bool:
        return self.capability is None or self.capability >= _CAPABILITY_FOR.get(dtype, ())

    @property
    def has_bf16(self) -> bool:
        return self.has("bf16")


def visible_gpus() -> list[Gpu]:
    """In CUDA_VISIBLE_DEVICES's order. Raises SetupError where nvidia-smi exists but fails."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and not chosen.strip():
        return []
    rows = _ask_nvidia_smi()
    labels = [row[1] for row in rows] if chosen is None else chosen.split(",")
    gpus: list[Gpu] = []
    for label in (label.strip() for label in labels):
        if label.startswith("MIG-") and rows:
            # CUDA shows a process only one such slice, and every card that has them has bf16.
            return gpus or [Gpu(label, label, "MIG instance", _CAPABILITY_FOR["bf16"])]
        found = [
            row
            for row in rows
            if label == row[0] or (label.startswith("GPU-") and row[1].startswith(label))
        ]
        if len(found) != 1 or any(gpu.uuid == found[0][1] for gpu in gpus):
            break  # as CUDA does, ignore a wrong entry and all that follow it
        _, uuid, name, *capability = found[0]
        gpus.append(Gpu(label, uuid, name, _parse_capability("".join(capability))))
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


def _ask_nvidia_smi() -> list[list[str]]:
    for fields in ("index,uuid,name,compute_cap", "index,uuid,name"):  # older drivers: the second
        try:
            answer = subprocess.run(
                ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SECONDS_TO_ANSWER,
                check=False,
            )
        except FileNotFoundError:
            return []
        except (OSError, subprocess.TimeoutExpired) as error:
            raise _broken_driver(str(error)) from error
        if answer.returncode == 0:
            rows = csv.reader(answer.stdout.splitlines(), skipinitialspace=True)
            return [row for row in rows if len(row) >= 3 and row[0].isdecimal()]
    if "No devices were found" in answer.stdout:
        return []
    raise _broken_driver((answer.stdout + answer.stderr).strip())


def _broken_driver(complaint: str) -> SetupError:
    return SetupError(
        f"nvidia-smi failed: {complaint}\nRepair the NVIDIA driver, or choose the device cpu."
    )


def _parse_capability(text: str) -> tuple[int, ...] | None:
    parts = text.strip().split(".")
    return tuple(map(int, parts)) if all(part.isdecimal() for part in parts) else None
