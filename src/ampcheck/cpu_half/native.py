"""The compiled library, and how to replace a part of Paddle safely. Never imports Paddle."""

import ctypes
import functools
from typing import Any

from ampcheck.cpu_half.build import build_library, paddle_root
from ampcheck.errors import SetupError


@functools.cache
def library() -> ctypes.CDLL:
    path = build_library()
    try:
        # Global, so that its functions take the place of Paddle's.
        loaded = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        if "undefined symbol" in str(error):
            raise unsupported_paddle(str(error).removeprefix(f"{path}: ")) from error
        raise SetupError(
            f"cannot load the library for CPU ranks: {error}. If programs may not run from "
            f"{path.parent}, choose another folder: export AMPCHECK_CACHE_DIR=/some/folder"
        ) from error
    for returns_error in ("install", "reduce_scatter", "all_to_all"):
        getattr(loaded, f"cpu_half_{returns_error}").restype = ctypes.c_char_p
    return loaded


def register_kernels(paddle_version: str) -> None:
    """Call once Paddle is imported. It first checks that Paddle calls each of the overrides."""
    if sgd_takes_fp32_gradient(paddle_version):
        library().cpu_half_accept_fp32_gradient(b"sgd")
    if problem := library().cpu_half_install():
        raise unsupported_paddle(problem.decode(errors="replace"))


def sgd_takes_fp32_gradient(paddle_version: str) -> bool:
    """Whether CUDA's kernel does, for a half parameter. A CPU wheel cannot show it.

    That came after the 3.3 branch, so a build from source, which calls itself 0.0.0, has it.
    """
    return not paddle_version.startswith(("3.2.", "3.3."))


def replace(owner: Any, name: str, replacement: Any) -> Any:
    """Set an attribute that must exist, since a new one would have no effect. Gives the old one."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return original


def unsupported_paddle(problem: str) -> SetupError:
    return SetupError(
        f"CPU ranks cannot run on the Paddle in {paddle_root()}: {problem}. Test this build on "
        "GPUs (--amp-device gpu), or use one that is known to work: pip install paddlepaddle==3.3.1"
    )
