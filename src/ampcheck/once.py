"""Computes a result once for all of pytest-xdist's workers."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from ampcheck import codec
from ampcheck.files import write_atomically
from ampcheck.launch import lines


def compute_once(folder: Path, key: object, compute: Callable[[], bytes]) -> Path:
    """Return the file in `folder` that holds what `compute` gave for `key`.

    The first process to ask computes it while the others wait. If that raises, the next one tries.
    `key` is anything that `codec.canonical` takes.
    """
    name = hashlib.sha256(codec.canonical([key, mapped_test()])).hexdigest()[:32]
    file = folder / name
    if not file.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                write_atomically(file, compute())
    return file


def mapped_test() -> str:
    """Identify the test whose lines `ampcheck pr` is recording for its map, or return "".

    Such a test shares no work with others, since their lines would be missing from its record.
    """
    return "" if lines.ONLY in os.environ else os.getenv(lines.OF_JOBS, "")
