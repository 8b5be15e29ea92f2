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
# This runs before ampcheck is installed, so it cannot ask paddle_versions. A test compares the two.
TOO_OLD = ("1.", "2.", "3.0.", "3.1.")
_INDEX = "https://www.paddlepaddle.org.cn/packages/stable/cu{}{}/"
# Each build's CUDA, and the lowest and highest compute capability that it has kernels for.
_CUDA_BUILDS = {
    (11, 8): (6.0, 8.9),
    (12, 6): (6.1, 9.0),
    (12, 9): (7.5, 12.9),
    (13, 0): (7.5, 12.9),
}

_PROBE = f"""
import importlib.util, os, sys
package = os.path.dirname(importlib.util.find_spec("paddle").origin)
import importlib.metadata, json
found = [d for name in {DISTRIBUTIONS} for d in importlib.metadata.distributions(name=name)]
folders = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
print(json.dumps([
    found[0].version if found else "(built from source)",
    "%d.%d" % sys.version_info[:2],
    list(dict.fromkeys([os.path.dirname(package), *folders])),
]))
"""


@dataclass(frozen=True)
class InstalledPaddle:
    version: str
    python_version: str
    folders: list[str]  # hold Paddle, which is in the first, and its dependencies

    def why_unusable(self) -> str | None:
        if self.version.startswith(TOO_OLD):
            return f"version {self.version} is too old"
        if self.python_version != "{}.{}".format(*sys.version_info):
            return f"it was installed for Python {self.python_version}"
        return None


def paddle_of(python: str) -> InstalledPaddle | None:
    """Find the Paddle that `python` would import. It is not imported, so a broken one counts."""
    output = _output_of(python, "-c", _PROBE)
    return InstalledPaddle(*json.loads(output.splitlines()[-1])) if output else None


def paddle_outside_venv() -> InstalledPaddle | None:
    """Find a usable Paddle of the Python that the user would get without this environment."""
    own_bin = Path(sys.prefix, "bin")
    path = os.pathsep.join(folder for folder in os.get_exec_path() if Path(folder) != own_bin)
    chosen = os.environ.get("PYTHON")
    for name in [chosen] if chosen else ["python3", "python", f"python3.{sys.version_info[1]}"]:
        if (python := shutil.which(name, path=path)) and (paddle := paddle_of(python)):
            if (reason := paddle.why_unusable()) is None:
                return paddle
            say(f"ignoring the Paddle in {paddle.folders[0]}: {reason}")
    return None


def gpu_index() -> str | None:
    """Return Paddle's index for this machine's cards and driver, or None without a usable GPU."""
    banner = re.search(r"CUDA (?:UMD )?Version\s*:\s*(\d+)\.(\d+)", _output_of("nvidia-smi"))
    if banner is None:
        return None
    if mirror := os.environ.get("PADDLE_INDEX_URL"):
        return mirror
    driver = int(banner[1]), int(banner[2])
    listing = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    cards = sorted(set(re.findall(r"^\d+\.\d+$", listing, re.MULTILINE)))
    builds = [
        build
        for build, (lowest, highest) in _CUDA_BUILDS.items()
        if all(lowest <= float(card) <= highest for card in cards)
    ]
    if not builds:
        say(
            f"no build of Paddle serves compute capability {' and '.join(cards)}. "
            "Give one in PADDLE_WHEEL to use the GPUs."
        )
        return None
    if older := [build for build in builds if build <= driver]:
        return _INDEX.format(*older[-1])
    gap = "these GPUs need Paddle's build for CUDA {}.{}, and the driver stops at {}.{}".format(
        *builds[0], *driver
    )
    # Within a major version, CUDA runs compiled kernels on an older driver.
    if builds[0][0] == driver[0]:
        say(f"{gap}. That build is taken; update the driver if it does not start.")
        return _INDEX.format(*builds[0])
    say(f"{gap}. Update the driver to use them.")
    return None


def say(message: str) -> None:
    print(f"ci: {message}", file=sys.stderr, flush=True)


def _output_of(*command: str) -> str:
    """Return "" if the command is missing, fails or hangs, as nvidia-smi may with a bad driver."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
