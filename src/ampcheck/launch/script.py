"""Runs a user's script inside a rank, with the same start and exit as `python script.py`."""

import atexit
import contextlib
import faulthandler
import gc
import importlib.abc
import importlib.machinery
import io
import os
import runpy
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ampcheck import cpu_half


def run_script(payload: dict[str, Any], after_import: Callable[[], None] | None = None) -> None:
    """Run the script in `payload["argv"]`. `after_import` is called once it has imported Paddle."""
    sys.argv = [os.fsdecode(argument) for argument in payload["argv"]]
    sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
    if payload["emulate"] or after_import:
        sys.meta_path.insert(0, _PaddleImportHook(payload["emulate"], after_import))
    atexit._clear()
    status = 1
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
        status = 0
    except SystemExit as exit_request:
        status = _exit_status(exit_request.code)
    finally:
        if status == 0:  # after a failure, the script's threads may be waiting for ever
            threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush_files()
    if status:
        os._exit(status)


def _exit_status(code: object) -> int:
    if code is None or isinstance(code, int):
        return (code or 0) & 0xFF
    print(code, file=sys.stderr)
    return 1


def _flush_files() -> None:
    """Flush all open files. A rank ends with `os._exit`, which skips the interpreter's cleanup."""
    # Flush first: in a reference cycle, the collector may close a buffer before its text wrapper.
    for file in gc.get_objects():
        if issubclass(type(file), io.IOBase):
            with contextlib.suppress(Exception):
                file.flush()
    gc.collect()


class _PaddleImportHook(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Sets up Paddle at the script's own `import paddle`, so that flags set before it apply."""

    def __init__(self, emulates: bool, after_import: Callable[[], None] | None) -> None:
        self._emulates, self._after_import = emulates, after_import

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "paddle":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec:
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        sys.meta_path.remove(self)
        del sys.modules["paddle"]  # the import statement takes whatever replaces it there
        warnings.filterwarnings("ignore", "No ccache found")  # nothing here compiles with it
        if self._emulates:
            cpu_half.install()
            cpu_half.emulate_gpu()
        importlib.import_module("paddle")
        faulthandler.enable(file=2)
        if self._after_import:
            self._after_import()
