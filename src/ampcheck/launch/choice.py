"""Choose the device and the launcher."""

from collections.abc import Sequence

from ampcheck.launch.build import paddle_build
from ampcheck.launch.fork import ForkLauncher
from ampcheck.launch.job import Nodes
from ampcheck.launch.launcher import Launcher


def open_launcher(
    device: str = "auto",
    launcher: str | None = None,
    preload: Sequence[str] = (),
    nodes: Nodes | None = None,
) -> Launcher:
    paddle_build()
    return ForkLauncher("cpu", preload)
