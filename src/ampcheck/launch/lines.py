"""Records which lines of Paddle's Python a rank runs, if the variables below are set.

Each line is written the first time that it runs, so a rank that crashes or is killed loses none.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType

OF_JOBS = "AMPCHECK_JOB_LINES"
"""A file to which every rank appends the lines of its job."""
OF_IMPORTS = "AMPCHECK_IMPORT_LINES"
"""A file for the lines that run on import. Only the first process to import Paddle writes it."""
PACKAGE = "AMPCHECK_LINES_IN"
"""Paddle's folder."""
ONLY = "AMPCHECK_LINES_ONLY"
"""If set, the only files to trace, separated by newlines. That is much faster than tracing all."""

Lines = dict[str, int]
"""Maps each file's path within Paddle to a bit mask, in which bit N is set if line N ran."""
_Tracer = Callable[[FrameType, str, object], "_Tracer | None"]


def recording_job() -> contextlib.AbstractContextManager[None]:
    path = os.environ.get(OF_JOBS)
    return _recording(path) if path else contextlib.nullcontext()


@contextlib.contextmanager
def recording_import() -> Iterator[None]:
    path = os.environ.get(OF_IMPORTS)
    if not path or os.path.exists(path):
        yield
        return
    partial = f"{path}.{os.getpid()}"
    with _recording(partial, buffering=-1):
        yield
    os.replace(partial, path)


def joined(records: Iterable[Lines]) -> Lines:
    union: Lines = {}
    for lines in records:
        for path, mask in lines.items():
            union[path] = union.get(path, 0) | mask
    return union


@contextlib.contextmanager
def _recording(path: str, buffering: int = 0) -> Iterator[None]:
    earlier = sys.gettrace()
    with open(path, "ab", buffering=buffering) as file:
        tracers = _Tracers(file.write)

        def on_call(frame: FrameType, *_: object) -> "_Tracer | None":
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


class _Tracers(dict[str, "_Tracer | None"]):
    """Maps a file name to its function for `sys.settrace`, or to None if it is not traced."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._package = os.path.join(os.environ[PACKAGE], "")
        self._only = os.environ[ONLY].splitlines() if ONLY in os.environ else None

    def __missing__(self, file: str) -> "_Tracer | None":
        path = file.removeprefix(self._package)
        is_watched = path != file and (self._only is None or path in self._only)
        self[file] = self._tracer_of(os.fsencode(path)) if is_watched else None
        return self[file]

    def _tracer_of(self, path: bytes) -> _Tracer:
        seen: set[int | None] = {None}

        def on_line(frame: FrameType, event: str, _: object) -> _Tracer:
            if (line := frame.f_lineno) not in seen:
                seen.add(line)
                with contextlib.suppress(ValueError):  # a thread that outlived the job
                    self._write(b"%d %s\n" % (line, path))
            return on_line

        return on_line
