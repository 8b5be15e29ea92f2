"""Reading users' files, writing atomically, and finding the cache folder."""

import contextlib
import json
import os
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from ampcheck.errors import SetupError, UsageError

_T = TypeVar("_T")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def read_toml(path: Path) -> dict[str, object]:
    """Read a TOML file in UTF-8, or with the byte order mark that Windows tools write."""
    content = read_bytes(path)
    try:
        return dict(msgspec.toml.decode(content.decode(json.detect_encoding(content))))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct that line.") from error


def read_toml_as(path: Path, shape: type[_T]) -> _T:
    """Read a TOML file into a type that msgspec can check."""
    try:
        return msgspec.convert(read_toml(path), shape)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: {error}. Correct that entry.") from None


@contextlib.contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"cannot write {path}: {error.strerror or error}. "
            "Free some space there, or choose a folder that you can write."
        ) from error


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` when the block ends, or is removed if the block raises."""
    partial = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        with explaining_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("xb") as file:
                yield file
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: str | bytes) -> None:
    with atomic_file(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def cache_dir() -> Path:
    """Return the cache folder. Only this user may write to it, as code is loaded from it."""
    for folder in _cache_candidates():
        if _is_private_and_writable(folder):
            return folder
    raise SetupError(
        f"cannot use {' or '.join(map(str, _cache_candidates()))} as a cache: it must be a folder "
        "that you, and only you, can write. Set AMPCHECK_CACHE_DIR to such a folder."
    )


def _cache_candidates() -> Iterator[Path]:
    """Yield candidates lazily: `gettempdir` writes a file, which slows a contained rank."""
    if chosen := os.environ.get("AMPCHECK_CACHE_DIR"):
        yield Path(chosen).absolute()
    else:
        yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ampcheck")
        yield Path(tempfile.gettempdir(), f"ampcheck-{os.getuid()}")


def _is_private_and_writable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        status = folder.stat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & stat.S_IWOTH
