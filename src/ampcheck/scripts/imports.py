"""Saves each run of a script from importing Paddle and compiling the script's project again.

CPU ranks are forked from a process that has imported Paddle. Paddle reads its flags on import, so
a script that sets some first is stopped at its import, and started again under those flags.
"""

import contextlib
import copy
import hashlib
import importlib.abc
import marshal
import os
import re
import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from ampcheck import codec
from ampcheck.files import write_atomically
from ampcheck.launch.environment import REPEATABLE_ON_GPU

Flags = dict[str, str] | None
"""The flags with which Paddle is imported before the fork. With None, each rank imports it."""

_FLAG = re.compile(r"FLAGS_|GLOG_")
_OTHER_SETTING = re.compile(r"PADDLE_|PARALLEL_|SOT_|PROTOCOL_BUFFERS_|\w+_THREADS$")
_REQUEST = "paddle-flags"


class PaddleFlags:
    """Learns the flags that a script sets before it imports Paddle."""

    def __init__(self) -> None:
        self.flags: Flags = {k: v for k, v in REPEATABLE_ON_GPU.items() if _FLAG.match(k)}
        self._has_changed = False

    def take_request(self, scratch: str) -> bool:
        """Return whether a rank asked for other flags. Flags that keep changing are given up."""
        if not (file := Path(scratch, _REQUEST)).exists():
            return False
        flags = codec.convert(codec.decode(file.read_bytes()), list[tuple[str, str]])
        self.flags = dict(flags) if flags and not self._has_changed else None
        self._has_changed = True
        file.unlink()
        return True


class ImportedPaddle(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Hides the rank's Paddle until the script imports it."""

    def __init__(self, flags: Flags, scratch: str) -> None:
        self._request, self._path = Path(scratch, _REQUEST), set(sys.path)
        self._variables = dict(os.environ) | (flags or {})
        self._packages = {name.partition(".")[0] for name in sys.modules} - {"__main__"}
        self._flags = flags or {}
        self._hidden: dict[str, ModuleType] = {}

    def install(self, script: str) -> None:
        if self._flags and "paddle" in sys.modules:
            self._require_no_shadowing([os.path.dirname(os.path.realpath(script))])
            names = [name for name in sys.modules if name.partition(".")[0] == "paddle"]
            self._hidden = {name: sys.modules.pop(name) for name in names}
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "paddle":
            return None
        self._require_no_shadowing(sys.path)
        spec = copy.copy(self._hidden["paddle"].__spec__)
        assert spec
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        now = os.environ
        changed = [k for k in {*now, *self._variables} if now.get(k) != self._variables.get(k)]
        flags = [name for name in changed if _FLAG.match(name)]
        if any(map(_OTHER_SETTING.match, changed)) or not all(name in now for name in flags):
            self._start_again({})
        if flags:
            self._start_again(self._flags | {name: now[name] for name in flags})
        sys.meta_path.remove(self)
        sys.modules.update(self._hidden)  # the import statement takes what replaces `module` here
        from ampcheck.paddle_internals.process import forget_parallel_environment

        forget_parallel_environment()

    def _require_no_shadowing(self, folders: list[str]) -> None:
        """The script's folders may have a module of the same name as one that Paddle imported."""
        added = [folder for folder in folders if folder not in self._path]
        specs = (PathFinder.find_spec(name, added) for name in self._packages)
        if any(spec and spec.origin for spec in specs):
            self._start_again({})

    def _start_again(self, flags: dict[str, str]) -> None:
        write_atomically(self._request, codec.encode(list(flags.items())))
        os._exit(1)


def share_bytecode(scratch: str) -> None:
    """Keep compiled modules in the scratch folder, as a run's own `__pycache__` is discarded."""
    compile_source, save = SourceFileLoader.source_to_code, SourceFileLoader.set_data
    libraries = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")

    def source_to_code(
        loader: SourceFileLoader, data: bytes, path: str, **options: int
    ) -> CodeType:
        key = hashlib.sha256(repr((path, options, data)).encode()).hexdigest()
        file = Path(scratch, f"bytecode-{key}")
        with contextlib.suppress(OSError, EOFError):  # another rank may still be writing it
            code: CodeType = marshal.loads(file.read_bytes())
            return code
        code = compile_source(loader, data, path, **options)
        with contextlib.suppress(OSError), file.open("xb") as new:
            new.write(marshal.dumps(code))
        return code

    def set_data(loader: SourceFileLoader, path: str, data: bytes, **options: int) -> None:
        if path.startswith(libraries):  # any other write would slow down all later reads
            save(loader, path, data, **options)

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[assignment, method-assign]
    SourceFileLoader.set_data = set_data  # type: ignore[assignment, method-assign]
