"""Imports the object that "package.module:name" or "file.py:name" refers to."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from ampcheck.errors import UsageError


def load_object(spec: str) -> object:
    """Return the object. A file is loaded only once, and its folder is added to `sys.path`."""
    location, _, name = spec.rpartition(":")
    if not location or not name or (location.startswith(".") and not location.endswith(".py")):
        raise UsageError(f"{spec!r} must be package.module:name or path/to/file.py:name")
    is_file = location.endswith(".py")
    found: object = _load_file(Path(location)) if is_file else _load_module(location)
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{location} defines no {name!r}")
        found = getattr(found, part)
    return found


def load_function(spec: str) -> Callable[..., object]:
    if not callable(function := load_object(spec)):
        raise UsageError(f"{spec} is a {type(function).__name__}. Name a function.")
    return function


def _load_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise UsageError(
            f"there is no module {name!r}: install it, or give its file as path/to/file.py"
        ) from None


def _load_file(path: Path) -> ModuleType:
    path = path.resolve()
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = path.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_" + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
