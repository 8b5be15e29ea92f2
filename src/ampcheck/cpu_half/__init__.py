"""Real fp16 and bf16, and the collectives of auto-parallel, on Paddle's CPU wheel.

Importing this package does not import Paddle. docs/cpu-ranks.md says how it works.
"""

import ctypes
import importlib
import importlib.util
import os
import sys

from ampcheck.cpu_half.build import build_library, missing_build_tools
from ampcheck.errors import SetupError

__all__ = ["build_library", "emulate_gpu", "install", "missing_build_tools"]

_library: ctypes.CDLL | None = None


def install(loopback_only: bool = True) -> None:
    """Load the library, import Paddle and fill the CPU wheel's holes. Call before `import paddle`."""
    global _library
    if _library is not None:
        return
    if "paddle" in sys.modules:
        raise SetupError("call ampcheck.cpu_half.install() before `import paddle`.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("GLOG_minloglevel", "2")
    if loopback_only:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    library = ctypes.CDLL(str(build_library()), mode=ctypes.RTLD_GLOBAL)
    import paddle

    library.cpu_half_install(os.fsencode(paddle.base.libpaddle.__file__))
    importlib.import_module("ampcheck.cpu_half.patches")
    if importlib.util.find_spec("ampcheck.cpu_half.static_graph"):
        importlib.import_module("ampcheck.cpu_half.static_graph").install()
    _library = library


def emulate_gpu() -> None:
    """Answer the calls that a script written for GPUs makes. Call after `install()`."""
    import paddle

    set_device = paddle.device.set_device
    paddle.set_device = paddle.device.set_device = lambda device: set_device("cpu")
