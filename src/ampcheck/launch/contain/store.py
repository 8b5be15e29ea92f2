"""The temporary folders that hold what a contained job writes."""

import contextlib
import fcntl
import glob
import itertools
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from ampcheck.errors import SetupError

_SHARED_MEMORY = "/dev/shm/"
_NEARLY_FULL_BYTES = 1 << 20


class Store:
    def __init__(self) -> None:
        self._folders: dict[str, str] = {}  # by parent folder
        self._numbers = itertools.count()
        self._discarded: set[str] = set()

    def contains(self, real: str) -> bool:
        return os.path.dirname(real) in self._folders.values()

    def folder_for(self, path: str) -> str:
        """Return the temporary folder for a copy of `path`, and create it if need be.

        Shared memory stays in /dev/shm, as CUDA cannot pin the pages of a file on disk.
        """
        try:
            is_shared = f"{path}/".startswith(_SHARED_MEMORY)
            parent = _SHARED_MEMORY if is_shared else tempfile.gettempdir()
            if parent not in self._folders:
                self._folders[parent] = _make_folder(os.path.realpath(parent))
        except OSError as error:
            raise _copy_error(f"write {path}", str(error)) from error
        return self._folders[parent]

    def new_path(self, path: str) -> str:
        return f"{self.folder_for(path)}/{next(self._numbers)}"

    def copy(self, real: str, status: os.stat_result, with_content: bool) -> str:
        """Copy a file into the store, and return the copy.

        Of a folder, copy only the attributes.
        """
        copy = self.new_path(real)
        try:
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(copy)
                shutil.copystat(real, copy)
            elif with_content:
                # Unlike shutil, cp keeps holes, and shares blocks where the file system can.
                command = ["cp", "-Pp", "--reflink=auto", "--", real, copy]
                done = subprocess.run(command, capture_output=True, text=True, errors="replace")
                if done.returncode:
                    raise _copy_error(f"change {real}", done.stderr.strip())
            else:
                Path(copy).touch()
                shutil.copymode(real, copy)
        except OSError as error:
            raise _copy_error(f"change {real}", str(error)) from error
        return copy

    def discard(self, real: str) -> None:
        self._discarded.add(real)

    def delete_discarded(self, in_use: Collection[str]) -> None:
        """Delete discarded files, except those that an unfinished call may still open."""
        for real in self._discarded.difference(in_use):
            self._discarded.remove(real)
            with contextlib.suppress(OSError):
                os.unlink(real)

    def check_disk_space(self) -> None:
        """Raise SetupError if the store's disk is full, so that the script is not blamed for it."""
        for parent, folder in self._folders.items():
            if shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES:
                raise SetupError(
                    f"the script's writes have filled {parent}, where they are kept during a run. "
                    "Free some space there" + ", or set TMPDIR" * (parent != _SHARED_MEMORY) + "."
                )

    def close(self) -> None:
        for folder in self._folders.values():
            _remove_folder(folder)


def _make_folder(parent: str) -> str:
    """Create a folder that stays locked while this process lives, and remove abandoned ones."""
    prefix = f"ampcheck-writes-{os.uname().nodename[:16]}-"  # other machines do not see our locks
    for folder in glob.glob(glob.escape(f"{parent}/{prefix}") + "*"):
        with contextlib.suppress(OSError):
            descriptor = _lock(folder)
            if os.fstat(descriptor).st_uid == os.geteuid():
                _remove_folder(folder)
            os.close(descriptor)
    unlocked = tempfile.mkdtemp(prefix=f".{prefix}", dir=parent)
    _lock(unlocked)
    locked = os.path.join(parent, os.path.basename(unlocked)[1:])
    os.rename(unlocked, locked)
    return locked


def _lock(folder: str) -> int:
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return descriptor


def _remove_folder(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):  # empty folders that the script made unreadable
            os.rmdir(f"{folder}/{name}")
        os.rmdir(folder)


def _copy_error(action: str, cause: str) -> SetupError:
    return SetupError(
        f"the script was stopped before it could {action}, since no private copy could be made "
        f"({cause}). The file must be readable, and TMPDIR must name a folder with room for it."
    )
