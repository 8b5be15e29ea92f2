"""Real fp16 and bf16, and the collectives of auto-parallel, on Paddle's CPU wheel.

Importing this package does not import Paddle. docs/cpu-ranks.md says how it works.
"""

import functools
import os
import sys

from ampcheck.cpu_half import native
from ampcheck.cpu_half.build import build_library, missing_build_tools
from ampcheck.errors import SetupError

__all__ = ["build_library", "emulate_gpu", "install", "missing_build_tools"]

_is_installed = False


def install(loopback_only: bool = True) -> None:
    """Load the library, import Paddle, and add what its CPU wheel lacks.

    Call this before `import paddle`. It starts no thread, so the process can fork afterwards.
    """
    global _is_installed
    if _is_installed:
        return
    if "paddle" in sys.modules:
        raise SetupError("call ampcheck.cpu_half.install() before `import paddle`.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("GLOG_minloglevel", "2")
    if loopback_only:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    native.library().cpu_half_set_loopback_only(loopback_only)
    native.library().cpu_half_set_jitter(int(os.environ.get("AMPCHECK_JITTER", "0")))
    import paddle

    native.register_kernels(paddle.version.full_version)
    try:
        from ampcheck.cpu_half import (
            adam,
            autocast,
            degradation,
            groups,
            messages,
            reference,
            self_test,
            static_graph,
        )

        autocast.install()
        reference.install()
        adam.install()
        with degradation.needed_for(degradation.GROUPS):
            groups.install()
        with degradation.needed_for(degradation.MESSAGES):
            messages.install()
        with degradation.needed_for(degradation.STATIC):
            static_graph.install()
    except (AttributeError, ImportError) as error:  # a name that every run needs is missing
        raise native.unsupported_paddle(str(error)) from error
    self_test.run()
    _is_installed = True


@functools.cache
def emulate_gpu() -> None:
    """Make Paddle's device API report a GPU, for scripts that are written for GPUs."""
    install()
    from ampcheck.cpu_half import emulation

    emulation.install()
