"""Chooses the device and the launcher."""

import sys
from collections.abc import Sequence

from ampcheck.errors import SetupError, UsageError
from ampcheck.launch.build import paddle_build
from ampcheck.launch.fork import ForkLauncher
from ampcheck.launch.gpus import Gpu, visible_gpus
from ampcheck.launch.job import Nodes
from ampcheck.launch.launcher import Launcher
from ampcheck.launch.paddle_launch import PaddleLauncher
from ampcheck.options import DEVICES, LAUNCHERS


def open_launcher(
    device: str = "auto",
    launcher: str | None = None,
    preload: Sequence[str] = (),
    nodes: Nodes | None = None,
    jitter: int = 0,
) -> Launcher:
    """Return a launcher, which starts no process until it is first used.

    The fork launcher imports the modules in `preload` once for all its CPU ranks, so they must
    start no threads.
    """
    if launcher not in (None, *LAUNCHERS):
        raise UsageError(f"launcher={launcher!r} must be one of {', '.join(LAUNCHERS)}")
    if nodes and nodes.nnodes == 1:
        nodes = None
    if nodes and launcher == "fork":
        raise UsageError("launcher='fork' cannot span machines: use the launcher paddle")
    if jitter and device == "gpu":
        raise UsageError("jitter changes only CPU ranks: drop it, or use the device cpu.")
    gpus = choose_gpus("cpu" if jitter and device == "auto" else device)
    uses_paddle = launcher == "paddle" or (launcher is None and (gpus or nodes))
    opened = PaddleLauncher(gpus, nodes) if uses_paddle else ForkLauncher(gpus, preload)
    opened.jitter = jitter
    return opened


def require_linux() -> None:
    if sys.platform != "linux":
        raise SetupError("ranks run only on Linux: use a Linux container, or WSL on Windows.")


def choose_gpus(device: str) -> list[Gpu]:
    """Return the GPUs to run on. An empty list means CPU ranks."""
    if device not in DEVICES:
        raise UsageError(f"device={device!r} must be one of {', '.join(DEVICES)}")
    require_linux()
    build = paddle_build()
    gpus = visible_gpus() if build.cuda and device != "cpu" else []
    if device == "gpu" and not build.cuda:
        raise SetupError(
            f"Paddle {build.version} in {build.location} is a CPU build. "
            "Install paddlepaddle-gpu, or choose the device cpu."
        )
    if device == "gpu" and not gpus:
        raise SetupError(
            "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the device cpu."
        )
    return gpus
