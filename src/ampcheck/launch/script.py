"""Runs a user's script inside a rank, with the same start and exit as `python script.py`."""

import atexit
import contextlib
import faulthandler
import gc
import importlib.abc
import importlib.machinery
import io
import itertools
import os
import runpy
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ampcheck import cpu_half
from ampcheck.cpu_half import gaps, native
from ampcheck.errors import UsageError

_spawns = itertools.count()


def run_script(
    payload: dict[str, Any],
    after_import: Callable[[], None] | None = None,
    on_failure: Callable[[BaseException], None] = lambda error: None,
) -> None:
    """Run the script in `payload["argv"]`. `after_import` is called once it has imported Paddle."""
    sys.argv = [os.fsdecode(argument) for argument in payload["argv"]]
    is_module = payload.get("is_module", False)
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(sys.argv[0])))
    sys.meta_path.insert(0, _PaddleImportHook(payload["emulate"], after_import))
    atexit._clear()
    status = 1
    try:
        if is_module:
            _run_module(sys.argv[0])
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
        status = 0
    except BaseException as error:
        if payload["emulate"] and (gap := gaps.behind(error)):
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


def _run_module(name: str) -> None:
    try:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    except ImportError as error:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        if innermost.f_globals["__name__"] != "runpy":
            raise
        raise UsageError(f"cannot run -m {name}: {error}") from None


class _SpawnedRanks:
    """What `spawn` returns. The work is done by then."""

    def join(self, timeout: float | None = None) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        raise UsageError(
            f"the script reads `{name}` of spawn's result. Under ampcheck each rank calls the "
            "worker itself, so there are no child processes. Remove that use"
        )


def _spawn(
    func: Callable[..., object], args: Sequence[object] = (), nprocs: int = -1, *_: Any, **__: Any
) -> _SpawnedRanks:
    """Stand in for `paddle.distributed.spawn`. The ranks exist already, so each calls `func`.

    The code after it is written to run once, when all workers are done, so only rank 0 returns.
    """
    if nprocs not in (-1, ranks := int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))):
        raise UsageError(f"the script spawns {nprocs} ranks, not {ranks}. Give -n {nprocs}")
    if ranks > 1 and next(_spawns):
        raise UsageError("the script calls spawn twice. Do all the ranks' work in one worker")
    func(*args)
    distributed = sys.modules["paddle.distributed"]
    if ranks > 1 and distributed.is_initialized():
        distributed.barrier()
    if int(os.environ.get("PADDLE_TRAINER_ID", "0")):
        sys.exit(0)
    return _SpawnedRanks()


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
        distributed = importlib.import_module("paddle.distributed")
        native.replace_in_all_modules("spawn", distributed.spawn, _spawn)
        faulthandler.enable(file=2)
        if self._after_import:
            self._after_import()
