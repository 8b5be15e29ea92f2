"""Finds the Paddle that a machine already has, or the build that suits its GPUs."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

DISTRIBUTIONS = ("paddlepaddle", "paddlepaddle-gpu")
_INDEX = "https://www.paddlepaddle.org.cn/packages/stable/cu{}{}/"
_CUDA_BUILDS = [(11, 8), (12, 6), (12, 9), (13, 0)]
# Newer builds leave out the cards before Turing, such as the V100, though new drivers run them.
_TURING, _LAST_BUILD_BEFORE_TURING = 7.5, (12, 6)

_PROBE = f"""
import importlib.util, os, sys
package = os.path.dirname(importlib.util.find_spec("paddle").origin)
import importlib.metadata, json
found = [d for name in {DISTRIBUTIONS} for d in importlib.metadata.distributions(name=name)]
folders = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
print(json.dumps([
    found[0].version if found else "0.0.0",
    "%d.%d" % sys.version_info[:2],
    list(dict.fromkeys([os.path.dirname(package), *folders])),
]))
"""


@dataclass(frozen=True)
class InstalledPaddle:
    version: str  # 0.0.0 for a build from source
    python_version: str
    folders: list[str]  # hold Paddle, which is in the first, and its dependencies

    def why_unusable(self) -> str | None:
        if self.version.startswith(("1.", "2.")):
            return f"version {self.version} is too old"
        if self.python_version != "{}.{}".format(*sys.version_info):
            return f"it was installed for Python {self.python_version}"
        return None


def paddle_of(python: str) -> InstalledPaddle | None:
    """The Paddle that `python` would import. It is not imported, so a broken one counts too."""
    output = _output_of(python, "-c", _PROBE)
    return InstalledPaddle(*json.loads(output.splitlines()[-1])) if output else None


def paddle_outside_venv() -> InstalledPaddle | None:
    """A usable Paddle of the Python that the user would get without this environment."""
    own_bin = Path(sys.prefix, "bin")
    path = os.pathsep.join(folder for folder in os.get_exec_path() if Path(folder) != own_bin)
    chosen = os.environ.get("PYTHON")
    for name in [chosen] if chosen else ["python3", "python", f"python3.{sys.version_info[1]}"]:
        if (python := shutil.which(name, path=path)) and (paddle := paddle_of(python)):
            if (reason := paddle.why_unusable()) is None:
                return paddle
            say(f"leaving aside the Paddle in {paddle.folders[0]}: {reason}")
    return None


def gpu_index() -> str | None:
    """Paddle's index for the newest CUDA that this machine runs, or None without a usable GPU."""
    banner = re.search(r"CUDA (?:UMD )?Version\s*:\s*(\d+)\.(\d+)", _output_of("nvidia-smi"))
    if banner is None:
        return None
    newest = int(banner[1]), int(banner[2])
    cards = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    if any(float(card) < _TURING for card in re.findall(r"^\d+\.\d+$", cards, re.MULTILINE)):
        newest = min(newest, _LAST_BUILD_BEFORE_TURING)
    builds = [build for build in _CUDA_BUILDS if build <= newest]
    if not builds:
        say(f"the driver stops at CUDA {banner[1]}.{banner[2]}; update it to use the GPUs")
        return None
    return os.environ.get("PADDLE_INDEX_URL") or _INDEX.format(*builds[-1])


def say(message: str) -> None:
    print(f"ci: {message}", file=sys.stderr, flush=True)


def _output_of(*command: str) -> str:
    """Empty if the command is missing, fails or hangs, as nvidia-smi does with a broken driver."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
