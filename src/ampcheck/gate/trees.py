"""The two Paddles that are compared: the installed one with files laid over it, or wheels."""

import hashlib
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ampcheck.errors import SetupError, UsageError
from ampcheck.files import cache_dir, write_atomically
from ampcheck.gate.checkout import PACKAGE, Change, Checkout, read, run_git

BUILD_BOTH = "Build a wheel of the change and of its base, and give --wheel and --base-wheel."


@dataclass(frozen=True)
class Tree:
    package: Path
    """A built Paddle's `paddle` folder."""
    files: Mapping[str, bytes | None] = field(default_factory=dict)
    """What is laid over it. None takes a file away."""

    def read(self, path: str) -> bytes | None:
        return self.files[path] if path in self.files else read(self.package / path)

    def lay_out(self, folder: Path) -> Path:
        """The `paddle` folder to import. With files to lay over, it is made of links."""
        if not self.files:
            return self.package
        try:
            _mirror(self.package, folder / "paddle", self.files)
        except OSError as error:
            raise SetupError(f"cannot lay the change out in {folder}: {error}") from None
        return folder / "paddle"


def overlaid(checkout: Checkout, package: Path) -> tuple[Tree, Tree]:
    """The base and the head, as near to the Paddle in `package` as the change allows."""
    if checkout.compiled:
        raise UsageError(f"the change needs a build, for {some(checkout.compiled)}. {BUILD_BOTH}")
    bases: dict[str, bytes | None] = {}
    heads: dict[str, bytes | None] = {}
    conflicts = []
    for change in checkout.changes:
        installed = read(package / change.path)
        try:
            head = _merge(installed, change)
            # Not simply the installed file: that lacks a merged fix which the change takes back.
            base = _merge(head, Change(change.path, change.head, change.base))
            if head != installed and _merge(base, change) != head:
                raise _Conflict
        except _Conflict:
            conflicts.append(PACKAGE + change.path)
            continue
        bases |= {change.path: base} if base != installed else {}
        heads |= {change.path: head} if head != installed else {}
    if conflicts:
        raise UsageError(
            f"the change does not apply to the Paddle in {package}, which has other code in "
            f"{some(conflicts)}. Install a Paddle that is nearer to the base. Or: {BUILD_BOTH}"
        )
    return Tree(package, bases), Tree(package, heads)


def unpacked(wheel: Path) -> Tree:
    """Unpacked once, into the cache."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            if "paddle/__init__.py" not in archive.namelist():
                raise UsageError(f"{wheel} is no wheel of Paddle: it has no paddle/__init__.py.")
            contents = repr([(one.filename, one.file_size, one.CRC) for one in archive.infolist()])
            folder = cache_dir() / "wheels" / hashlib.sha256(contents.encode()).hexdigest()[:20]
            if not folder.is_dir():
                folder.parent.mkdir(exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                    archive.extractall(Path(scratch, "whole"))
                    if not folder.is_dir():  # another run may have been quicker
                        Path(scratch, "whole").rename(folder)
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot unpack the wheel {wheel}: {error}") from None
    return Tree(folder / "paddle")


def differing_files(first: Tree, second: Tree) -> list[str]:
    """Of their Python."""
    paths = {*first.files, *second.files}
    if first.package != second.package:
        for package in (first.package, second.package):
            paths |= {str(file.relative_to(package)) for file in package.rglob("*.py")}
    return sorted(path for path in paths if first.read(path) != second.read(path))


def some(names: list[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


class _Conflict(Exception):
    pass


def _merge(current: bytes | None, change: Change) -> bytes | None:
    if current in (change.base, change.head):
        return change.head
    if current is None or change.base is None or change.head is None:
        raise _Conflict
    with tempfile.TemporaryDirectory() as folder:
        texts = {"current": current, "base": change.base, "head": change.head}
        for name, text in texts.items():
            write_atomically(Path(folder, name), text)
        merged = run_git(Path(folder), "merge-file", "--stdout", *texts)
    if merged.returncode:
        raise _Conflict
    return merged.stdout


def _mirror(source: Path, target: Path, files: Mapping[str, bytes | None]) -> None:
    """Only the folders on the way to a changed file are real."""
    target.mkdir(parents=True)
    inside: dict[str, dict[str, bytes | None]] = {}
    for path, text in files.items():
        name, _, rest = path.partition("/")
        if rest:
            inside.setdefault(name, {})[rest] = text
        elif text is not None:
            (target / name).write_bytes(text)
    for name, below in inside.items():
        _mirror(source / name, target / name, below)
    for entry in source.glob("*"):
        if entry.name not in (*files, *inside, "__pycache__"):
            (target / entry.name).symlink_to(entry)
    # File by file, or Python would write the changed files' bytecode into the installed Paddle.
    (target / "__pycache__").mkdir()
    for compiled in source.glob("__pycache__/*.pyc"):
        if f"{compiled.name.partition('.')[0]}.py" not in files:
            (target / "__pycache__" / compiled.name).symlink_to(compiled)
