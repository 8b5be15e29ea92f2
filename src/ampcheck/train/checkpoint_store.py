"""A folder of checkpoints: adding one, and finding the latest that a run may resume from.

A checkpoint is a subfolder. Its manifest, written last, gives its step, the run that it belongs to
and each file's checksum. Names and dates are ignored, and nothing here deletes from the folder.

Paddle's files are pickles, and loading one can run code. So a manifest is accepted only if no other
user can have written it, and ranks load a private copy whose checksums have been verified.
"""

import contextlib
import hashlib
import json
import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from filelock import FileLock, Timeout

from ampcheck import codec
from ampcheck.errors import SetupError
from ampcheck.files import write_atomically

FORMAT, VERSION = "ampcheck-checkpoint", 2
MANIFEST = "manifest.json"
BASELINES = "baselines"
"""The subfolder for the checkpoints of the runs that a case is compared with."""

_MAX_MANIFEST_BYTES = _CHUNK_BYTES = 1 << 20
_NAMES_IN_A_NOTICE = 3


class _Unusable(Exception):
    """A checkpoint cannot be used. The message gives the reason, to follow its name."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    run: dict[str, object]
    """What identifies the run that saved it."""
    files: dict[str, str]
    """The checksum of each file."""


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def publish(private: Path, folder: Path, run: dict[str, object], step: int) -> None:
    """Copy what the ranks saved to a new checkpoint. `run` is plain data that identifies the run.

    The checksums come from the private files, so tampering with `folder` cannot affect them.
    """
    checksums = {}
    mask = os.umask(0o077)
    try:
        for path in sorted(path for path in private.rglob("*") if path.is_file()):
            name = path.relative_to(private).as_posix()
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("rb") as source, (folder / name).open("xb") as target:
                checksums[name] = _copy(source, target)
        body = {"format": FORMAT, "version": VERSION, "step": step, "run": run, "files": checksums}
        write_atomically(folder / MANIFEST, json.dumps({**body, "sha256": digest(body)}, indent=1))
    except OSError as error:
        raise SetupError(
            f"cannot write the checkpoint {folder}: {error.strerror or error}. "
            "Free some space there and run the same command again: earlier checkpoints are kept."
        ) from error
    finally:
        os.umask(mask)


class CheckpointStore:
    """One run's view of a folder that other runs may share."""

    def __init__(self, folder: Path, run: dict[str, object], notify: Callable[[str], None]) -> None:
        self.folder, self.notify = folder, notify
        self.run: dict[str, object] = json.loads(json.dumps(run))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock the run. A second process waits, and then resumes from the first one's work."""
        lock = FileLock(self.folder / f".{digest(self.run)[:16]}.lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not os.access(self.folder, os.R_OK | os.W_OK | os.X_OK):
                raise PermissionError("permission denied")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                self.notify(f"waiting for another process that trains this run in {self.folder}")
                lock.acquire()
        except OSError as error:
            raise SetupError(
                f"cannot keep checkpoints in {self.folder}: {error.strerror or error}. "
                "Give --checkpoint-dir a folder that you can write."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def restore_latest(self, last_step: int, copy: Path) -> Checkpoint | None:
        """Copy the valid checkpoint with the highest step up to `last_step` to a new folder."""
        passed_over: dict[str, list[str]] = defaultdict(list)
        candidates, found = [], None
        for folder in sorted(self.folder.iterdir()):
            if os.path.isdir(folder) and folder.name != BASELINES:
                try:
                    candidates.append(self._read(folder, last_step))
                except _Unusable as reason:
                    passed_over[str(reason)].append(folder.name)
        for checkpoint in sorted(candidates, key=lambda candidate: -candidate.step):
            try:
                _copy_verified(checkpoint, copy)
            except _Unusable as reason:
                passed_over[str(reason)].append(checkpoint.folder.name)
                shutil.rmtree(copy, ignore_errors=True)
            else:
                found = checkpoint
                break
        for why, names in passed_over.items():
            shown = ", ".join(map(repr, names[:_NAMES_IN_A_NOTICE]))
            more = len(names) - _NAMES_IN_A_NOTICE
            self.notify(f"passing over {shown}{f' and {more} more' * (more > 0)}: {why}")
        return found

    def _read(self, folder: Path, last_step: int) -> Checkpoint:
        checkpoint = _read_manifest(folder)
        theirs = checkpoint.run
        # Compare the shared fields: older manifests have fewer, and a new import changes a file.
        compared = [key for key in self.run if key in theirs] or list(self.run)
        if key := next((k for k in compared if theirs.get(k) != self.run[k]), ""):
            raise _Unusable(
                f"foreign, with {key}={theirs.get(key)!r} where this run has {self.run.get(key)!r}"
            )
        if checkpoint.step > last_step:
            raise _Unusable(f"beyond the {last_step} steps that were asked for")
        return checkpoint


def _read_manifest(folder: Path) -> Checkpoint:
    if not os.path.lexists(folder / MANIFEST) and os.access(folder, os.X_OK):
        raise _Unusable(f"half-written or no checkpoint, as there is no {MANIFEST}")
    with _opened(folder, MANIFEST) as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise _Unusable(f"not safe to load, as another user can have written {MANIFEST}")
        try:
            manifest = json.loads(file.read(_MAX_MANIFEST_BYTES))
        except (ValueError, RecursionError, OSError):
            raise _Unusable(f"corrupt, as {MANIFEST} is truncated or not JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise _Unusable(f"foreign, as ampcheck did not write {MANIFEST}")
    if (version := manifest.get("version")) not in range(1, VERSION + 1):
        raise _Unusable(f"in format {version!r}, and this ampcheck reads 1 to {VERSION}")
    if manifest.pop("sha256", None) == digest(manifest):
        with contextlib.suppress(ValueError):
            checkpoint = codec.convert({**manifest, "folder": folder}, Checkpoint)
            paths = [PurePosixPath(name) for name in checkpoint.files]
            if paths and not any(path.is_absolute() or ".." in path.parts for path in paths):
                return checkpoint
    raise _Unusable(f"corrupt, as {MANIFEST} has been changed")


def _copy_verified(checkpoint: Checkpoint, copy: Path) -> None:
    for name, expected in checkpoint.files.items():
        with _opened(checkpoint.folder, name) as source:
            try:
                (copy / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with (copy / name).open("wb") as target:
                    actual = _copy(source, target)
            except OSError as error:
                raise SetupError(
                    f"cannot copy {checkpoint.folder / name} to {copy}: {error.strerror or error}. "
                    "Free some space there."
                ) from error
        if actual != expected:
            raise _Unusable(f"truncated or corrupt, as {name!r} does not match its checksum")


def _opened(folder: Path, name: str) -> BinaryIO:
    try:  # without O_NONBLOCK a named pipe would wait for ever
        descriptor = os.open(folder / name, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise _Unusable(f"incomplete, as {name!r} cannot be read ({error.strerror})") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise _Unusable(f"corrupt, as {name!r} is not a file")
    return os.fdopen(descriptor, "rb")


def _copy(source: BinaryIO, target: BinaryIO) -> str:
    """Copy the file, and return the checksum of the copied bytes."""
    checksum = hashlib.sha256()
    while chunk := source.read(_CHUNK_BYTES):
        checksum.update(chunk)
        target.write(chunk)
    return checksum.hexdigest()
