"""Notes which lines of Paddle's Python a rank runs, where the environment asks for that.

Each line is written the first time that it runs, so a rank that crashes or is killed loses none.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

OF_JOBS = "AMPCHECK_JOB_LINES"
"""A file to which every rank appends the lines of its job."""
OF_IMPORTS = "AMPCHECK_IMPORT_LINES"
"""A file for the lines that run on import, which only the first process to get there writes."""
PACKAGE = "AMPCHECK_LINES_IN"
"""Paddle's folder."""
ONLY = "AMPCHECK_LINES_ONLY"
"""If set, the only files to watch, one a line. That costs far less than watching all."""

Lines = dict[str, int]
"""For each file, from Paddle's folder, a number whose bit N says that line N ran."""


def noting_job() -> contextlib.AbstractContextManager[None]:
    path = os.environ.get(OF_JOBS)
    return _noting(path) if path else contextlib.nullcontext()


@contextlib.contextmanager
def noting_import() -> Iterator[None]:
    path = os.environ.get(OF_IMPORTS)
    if not path or os.path.exists(path):
        yield
        return
    partial = f"{path}.{os.getpid()}"
    with _noting(partial, buffering=-1):
        yield
    os.replace(partial, path)


def joined(many: Iterable[Lines]) -> Lines:
    together: Lines = {}
    for lines in many:
        for path, mask in lines.items():
            together[path] = together.get(path, 0) | mask
    return together


@contextlib.contextmanager
def _noting(path: str, buffering: int = 0) -> Iterator[None]:
    earlier = sys.gettrace()
    with open(path, "ab", buffering=buffering) as file:
        tracers = _Tracers(file.write)

        def on_call(frame: FrameType, *_: object) -> Any:
            return tracers[frame.f_code.co_filename]

        threading.settrace(on_call)
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)
            threading.settrace(earlier)


def read_lines(file: Path) -> Lines:
    lines: Lines = {}
    for entry in set(file.read_bytes().splitlines()) if file.exists() else ():
        number, _, path = os.fsdecode(entry).partition(" ")
        lines[path] = lines.get(path, 0) | 1 << int(number)
    return lines


class _Tracers(dict[str, Any]):
    """By file name: a function for `sys.settrace`, or None for a file that is not watched."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._package = os.path.join(os.environ[PACKAGE], "")
        self._only = os.environ[ONLY].splitlines() if ONLY in os.environ else None

    def __missing__(self, file: str) -> Any:
        path = file.removeprefix(self._package)
        is_watched = path != file and (self._only is None or path in self._only)
        self[file] = self._tracer_of(os.fsencode(path)) if is_watched else None
        return self[file]

    def _tracer_of(self, path: bytes) -> Any:
        seen: set[int | None] = {None}

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            if (line := frame.f_lineno) not in seen:
                seen.add(line)
                with contextlib.suppress(ValueError):  # a thread that outlived the job
                    self._write(b"%d %s\n" % (line, path))
            return on_line

        return on_line
