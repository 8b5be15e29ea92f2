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
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

from ampcheck import codec, cpu_half
from ampcheck.cpu_half import gaps, native
from ampcheck.errors import UsageError
from ampcheck.launch.spawning import Role, take_role


def run_script(
    payload: Mapping[str, object],
    after_import: Callable[[], None] | None = None,
    on_failure: Callable[[BaseException], None] = lambda error: None,
) -> None:
    """Run the script in `payload["argv"]`. `after_import` is called once it has imported Paddle."""
    role = take_role(bool(payload.get("may_spawn")))
    sys.argv = [os.fsdecode(argument) for argument in codec.convert(payload["argv"], list[bytes])]
    is_module, emulates = payload.get("is_module"), bool(payload["emulate"])
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(sys.argv[0])))
    sys.meta_path.insert(0, _PaddleImportHook(emulates, role, after_import))
    atexit._clear()
    status = 1
    try:
        role.run(_run_module if is_module else _run_file)
        status = 0
    except BaseException as error:
        if emulates and (gap := gaps.behind(error)):
            traceback.print_exc()
            raise gap from None
        if isinstance(error, SystemExit):
            status = _exit_status(error.code)
        if status:
            on_failure(error)
        if not isinstance(error, SystemExit):
            raise
    finally:
        if status == 0:  # after a failure, the script's threads may be waiting for ever
            threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush_files()
    if status:
        os._exit(status)
    role.finish()


def _run_file() -> None:
    runpy.run_path(sys.argv[0], run_name="__main__")


def _run_module() -> None:
    name = sys.argv[0]
    try:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    except ImportError as error:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        if innermost.f_globals["__name__"] != "runpy":
            raise
        raise UsageError(f"cannot run -m {name}: {error}") from None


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

    def __init__(self, emulates: bool, role: Role, after_import: Callable[[], None] | None) -> None:
        self._emulates, self._role, self._after_import = emulates, role, after_import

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
        distributed = importlib.import_module("paddle.distributed")
        native.replace_in_all_modules("spawn", distributed.spawn, self._role.spawn)
        self._role.after_import(sys.modules["paddle"])
        faulthandler.enable(file=2)
        if self._after_import:
            self._after_import()
