"""Loads the compiled library, and replaces attributes of Paddle. Never imports Paddle."""

import ctypes
import functools
import sys

from ampcheck.cpu_half import cuda_kernels
from ampcheck.cpu_half.build import build_library, paddle_root
from ampcheck.errors import SetupError
from ampcheck.paddle_types import PaddleObject
from ampcheck.paddle_versions import sgd_takes_fp32_gradient


@functools.cache
def library() -> ctypes.CDLL:
    path = build_library()
    try:
        # RTLD_GLOBAL makes its functions override Paddle's.
        loaded = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        if "undefined symbol" in str(error):
            raise unsupported_paddle(str(error).removeprefix(f"{path}: ")) from error
        raise SetupError(
            f"cannot load the library for CPU ranks: {error}. If programs may not run from "
            f"{path.parent}, choose another folder: export AMPCHECK_CACHE_DIR=/some/folder"
        ) from error
    for name in ("install", "reduce_scatter", "all_to_all", "send_receipt", "await_receipt"):
        getattr(loaded, f"cpu_half_{name}").restype = ctypes.c_char_p  # an error, or None
    return loaded


def register_kernels(paddle_version: str) -> None:
    """Check that Paddle calls each override, and add the kernels. Call after `import paddle`."""
    if sgd_takes_fp32_gradient(paddle_version):
        library().cpu_half_accept_fp32_gradient(b"sgd")
    for dtype in cuda_kernels.HALVES:
        for op in cuda_kernels.missing(dtype, paddle_version):
            message = cuda_kernels.refusal(op, dtype)
            library().cpu_half_refuse_kernel(op.encode(), dtype.encode(), message.encode())
    if problem := library().cpu_half_install():
        raise unsupported_paddle(problem.decode(errors="replace"))


def replace(owner: object, name: str, replacement: object) -> PaddleObject:
    """Replace an attribute and return the old value. It must exist, or Paddle would not use it."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return original


def replace_in_all_modules(name: str, original: object, replacement: object) -> None:
    """Replace `original` in every module of Paddle that has imported it as `name`."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "paddle" and vars(module).get(name) is original:
            setattr(module, name, replacement)


def unsupported_paddle(problem: str) -> SetupError:
    return SetupError(
        f"CPU ranks cannot run on the Paddle in {paddle_root()}: {problem}. Test this build on "
        "GPUs (--amp-device gpu), or use one that is known to work: pip install paddlepaddle==3.3.1"
    )
