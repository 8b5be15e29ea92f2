"""Preloads tcmalloc into forked CPU ranks, if it is installed.

Paddle allocates hundreds of small objects for each op on a distributed tensor, and glibc's
allocator takes a sixth of a rank's time over them.
"""

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

_LIBRARY = "libtcmalloc_minimal.so.4"
_LOADER_CACHE = Path("/etc/ld.so.cache")


def find_tcmalloc() -> str | None:
    """Return tcmalloc's name or path for LD_PRELOAD, or None if it is not installed."""
    in_conda = Path(sys.prefix, "lib", _LIBRARY)
    if in_conda.is_file() and not {" ", ":"} & set(sys.prefix):  # these end a path in LD_PRELOAD
        return str(in_conda)
    # ctypes.util.find_library would run the compiler, and take longer than a case's start.
    with contextlib.suppress(OSError):
        if os.fsencode(_LIBRARY) + b"\0" in _LOADER_CACHE.read_bytes():
            return _LIBRARY
    return None


def with_tcmalloc(variables: Mapping[str, str]) -> dict[str, str]:
    """Add tcmalloc to an environment that has no LD_PRELOAD.

    An existing value is kept even if it is empty, as a sanitizer has its own allocator.
    """
    library = None if "LD_PRELOAD" in variables else find_tcmalloc()
    return {**variables, "LD_PRELOAD": library} if library else dict(variables)
