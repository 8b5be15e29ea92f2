"""The two Paddles that are compared: the installed one with changed files overlaid, or wheels."""

import filecmp
import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.files import cache_dir, explaining_write_errors, write_atomically
from ampcheck.gate.checkout import PACKAGE, ChangedFile, Checkout, read, run_git
from ampcheck.launch import paddle_build
from ampcheck.report.digest import abridge

BUILD_BOTH = "Build a wheel of the change and of its base, and give --wheel and --base-wheel."
_NATIVE = (".h", ".cc", ".cu")


@dataclass(frozen=True)
class Tree:
    package: Path
    """A built Paddle's `paddle` folder."""
    files: Mapping[str, bytes | None] = field(default_factory=dict)
    """Files that replace the package's own. None deletes a file."""

    def read(self, path: str) -> bytes | None:
        return self.files[path] if path in self.files else read(self.package / path)

    def lay_out(self, folder: Path) -> Path:
        """Return the `paddle` folder to import, built from links if any file is replaced."""
        if not self.files:
            return self.package
        with explaining_write_errors(folder):
            _mirror(self.package, folder / "paddle", self.files)
            _link_all(_libraries_beside(self.package), folder)
        return folder / "paddle"


def overlaid(checkout: Checkout, package: Path) -> tuple[Tree, Tree]:
    """Return the base and the head, made by merging the change into the Paddle in `package`."""
    if checkout.compiled:
        raise UsageError(
            f"the change needs a build, for {abridge(checkout.compiled)}. {BUILD_BOTH}"
        )
    bases: dict[str, bytes | None] = {}
    heads: dict[str, bytes | None] = {}
    conflicts = []
    for change in checkout.changes:
        installed = read(package / change.path)
        try:
            head = _merge(installed, change)
            # The installed file is not the base: it may lack a fix that the change reverts.
            base = _merge(head, ChangedFile(change.path, change.head, change.base))
            if head != installed and _merge(base, change) != head:
                raise _Conflict
        except _Conflict:
            conflicts.append(PACKAGE + change.path)
            continue
        if base != installed:
            bases[change.path] = base
        if head != installed:
            heads[change.path] = head
    if conflicts:
        raise UsageError(
            f"the change does not apply to the Paddle in {package}, which has other code in "
            f"{abridge(conflicts)}. Install a Paddle that is nearer to the base. Or: {BUILD_BOTH}"
        )
    return Tree(package, bases), Tree(package, heads)


def check_wheels(checkout: Checkout, base: Tree, head: Tree) -> None:
    """Raise unless the head has the checkout's changes and the base does not."""
    # A wheel leaves some of the repository's files out.
    shipped = [
        change
        for change in checkout.changes
        if change.has_edits and (change.base is None or base.read(change.path) is not None)
    ]
    lacking = [PACKAGE + change.path for change in shipped if not _has_change(head, change)]
    if checkout.compiled and _lacks_compiled(checkout, base.package, head.package):
        lacking += checkout.compiled
    if lacking:
        raise UsageError(
            f"the change was not tested: --wheel lacks its edits to {abridge(lacking)}. "
            "Build the wheel from the checkout as it is now."
        )
    if early := [PACKAGE + change.path for change in shipped if _has_change(base, change)]:
        raise UsageError(
            f"the change was not tested: the base's Paddle already has its edits to "
            f"{abridge(early)}. {BUILD_BOTH}"
        )


def unpacked(wheel: Path) -> Tree:
    """Unpack a wheel into the cache, unless it is there already."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            if "paddle/__init__.py" not in archive.namelist():
                raise UsageError(f"{wheel} is not a wheel of Paddle: it has no paddle/__init__.py.")
            # A GPU wheel needs the libraries that pip installs beside it.
            libraries = _libraries_beside(paddle_build().location)
            files = [(f.filename, f.file_size, f.CRC) for f in archive.infolist()]
            contents = repr([*files, *libraries])
            folder = cache_dir() / "wheels" / hashlib.sha256(contents.encode()).hexdigest()[:20]
            if not folder.is_dir():
                folder.parent.mkdir(exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                    archive.extractall(Path(scratch, "whole"))
                    _link_all(libraries, Path(scratch, "whole"))
                    if not folder.is_dir():  # another run may have been quicker
                        Path(scratch, "whole").rename(folder)
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot unpack the wheel {wheel}: {error}") from None
    return Tree(folder / "paddle")


def differing_files(first: Tree, second: Tree) -> list[str]:
    """Return the paths of the Python files that differ."""
    paths = {*first.files, *second.files}
    if first.package != second.package:
        for package in (first.package, second.package):
            paths |= {str(file.relative_to(package)) for file in package.rglob("*.py")}
    return sorted(path for path in paths if first.read(path) != second.read(path))


def _lacks_compiled(checkout: Checkout, base: Path, head: Path) -> bool:
    """Whether the head was built before the compiled changes, or has the base's binaries."""
    version = read(head / "version/__init__.py") or b""
    for commit in re.findall(r"""(?m)^commit\s*=\s*['"]([0-9a-f]+)['"]""", version.decode()):
        since = run_git(checkout.root, "diff", "--name-only", "--no-renames", "-z", commit, "HEAD")
        if set(os.fsdecode(since.stdout).split("\0")).intersection(checkout.compiled):
            return True
    # An op's definition or a build script may change only generated Python.
    is_native = any(name.endswith(_NATIVE) for name in checkout.compiled)
    files = [
        str(file.relative_to(head))
        for file in head.rglob("*.so*" if is_native else "*")
        if file.is_file() and file.parent.name not in ("version", "__pycache__")
    ]
    return filecmp.cmpfiles(base, head, files, shallow=False)[0] == files


def _has_change(tree: Tree, change: ChangedFile) -> bool:
    try:
        return _merge(tree.read(change.path), change) == tree.read(change.path)
    except _Conflict:
        return False


class _Conflict(Exception):
    pass


def _merge(current: bytes | None, change: ChangedFile) -> bytes | None:
    """Apply the change to another version of its file, as git would merge it."""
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


def _libraries_beside(package: Path) -> list[Path]:
    """Return the folders, such as NCCL's and cuDNN's, that Paddle loads from `paddle/..`."""
    return sorted(path for name in ("nvidia", "paddle*.libs") for path in package.parent.glob(name))


def _link_all(sources: Iterable[Path], folder: Path) -> None:
    for source in sources:
        if not (folder / source.name).exists():
            (folder / source.name).symlink_to(source)


def _mirror(source: Path, target: Path, files: Mapping[str, bytes | None]) -> None:
    """Link `target` to `source`, creating real folders only on the paths to changed files."""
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
