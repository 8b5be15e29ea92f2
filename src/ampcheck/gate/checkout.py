"""A git checkout of Paddle, and how its working tree differs from a base."""

import functools
import hashlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ampcheck.errors import SetupError, UsageError
from ampcheck.gate import reach

PACKAGE = "python/paddle/"
# Files under these, or with these endings, cannot change what a built Paddle computes.
_INERT_FOLDERS = ("test/", "doc/", "docs/", "tools/", "ci/", "security/", "r/", "paddle/scripts/")
_INERT_ENDINGS = (".md", ".rst", ".pyi", ".pyc", ".png", ".jpg")
_BUILD_FILES = ("CMakeLists.txt", "setup.py")
_BUILD_FOLDERS = ("paddle/", "cmake/", "patches/", "third_party/", "python/")


@dataclass(frozen=True)
class ChangedFile:
    """One changed Python file of the package. Its text is None where it does not exist."""

    path: str
    """Relative to the package's folder, such as "amp/auto_cast.py"."""
    base: bytes | None
    head: bytes | None

    @functools.cached_property
    def has_edits(self) -> bool:
        """Whether more than comments, docstrings and formatting differ."""
        return bool(reach.changed_regions(self.path, self.base, self.head))


@dataclass(frozen=True)
class Checkout:
    root: Path
    base: str
    """The commit at which the change left the base branch."""
    head: str
    is_dirty: bool
    changes: list[ChangedFile]
    compiled: list[str]
    """Changed files that take effect only through a build."""

    @property
    def label(self) -> str:
        """The head's commit, with a "+" if there are uncommitted changes."""
        return f"{self.head}+" if self.is_dirty else self.head

    def differs_elsewhere(self, package: Path) -> list[str]:
        """Return the files outside the change in which the base differs from `package`."""
        changed, different = {change.path for change in self.changes}, []
        for entry in _names(git(self.root, "ls-tree", "-rz", self.base, PACKAGE)):
            metadata, _, name = entry.partition("\t")
            path, blob = name.removeprefix(PACKAGE), metadata.split()[2]
            # A wheel leaves some of the repository's files out.
            if path.endswith(".py") and path not in changed and (text := read(package / path)):
                kind = "sha1" if len(blob) == 40 else "sha256"
                if hashlib.new(kind, b"blob %d\0%s" % (len(text), text)).hexdigest() != blob:
                    different.append(path)
        return different


def read_checkout(folder: Path, base: str) -> Checkout:
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder}. Give a git checkout of Paddle.")
    root = Path(_text(git(folder, "rev-parse", "--show-toplevel")))
    if not (root / PACKAGE).is_dir():
        raise UsageError(f"{root} has no {PACKAGE}, so it is not a checkout of Paddle.")
    fork = _fork_point(root, base)
    tracked = _names(git(root, "diff", "--name-only", "--no-renames", "-z", fork, "--"))
    new = _names(git(root, "ls-files", "-z", "--others", "--exclude-standard", PACKAGE, "paddle/"))
    # An editor's backup or a log is not part of the change.
    new = [name for name in new if name.endswith((".py", ".h", ".cc", ".cu", ".yaml"))]
    in_base = set(_names(git(root, "ls-tree", "-rz", "--name-only", fork, PACKAGE)))
    changes, compiled = [], []
    for name in sorted({*tracked, *new}):
        if name.startswith(PACKAGE) and name.endswith(".py"):
            old = git(root, "cat-file", "blob", f"{fork}:{name}") if name in in_base else None
            old, head = _with_unix_newlines(old), read(root / name)
            if old != head:
                changes.append(ChangedFile(name.removeprefix(PACKAGE), old, head))
        elif _needs_a_build(name):
            compiled.append(name)
    is_dirty = bool(new or git(root, "diff", "--name-only", "HEAD", "--"))
    return Checkout(root, fork, _text(git(root, "rev-parse", "HEAD")), is_dirty, changes, compiled)


def read(file: Path) -> bytes | None:
    try:
        return _with_unix_newlines(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}.") from None


def git(folder: Path, *words: str) -> bytes:
    done = run_git(folder, *words)
    if done.returncode:
        error = done.stderr.decode(errors="replace").strip()
        raise UsageError(f"`git {words[0]}` failed in {folder}: {error}")
    return done.stdout


def run_git(folder: Path, *words: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", "-C", folder, *words], capture_output=True, check=False)
    except OSError as error:
        raise SetupError(f"cannot run git: {error.strerror}. Install it.") from None


def _fork_point(root: Path, base: str) -> str:
    found = run_git(root, "rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}")
    if found.returncode:
        raise UsageError(f"--base {base} is not a commit in {root}. Fetch it, or check its name.")
    fork = run_git(root, "merge-base", _text(found.stdout), "HEAD")
    if fork.returncode:
        raise UsageError(
            f"{base} and HEAD have no commit in common in {root}. "
            "If the clone is shallow, run `git fetch --unshallow` there."
        )
    return _text(fork.stdout)


def _needs_a_build(name: str) -> bool:
    is_hidden = PurePosixPath(name).name.startswith(".")
    if is_hidden or name.startswith(_INERT_FOLDERS) or name.endswith(_INERT_ENDINGS):
        return False
    return name in _BUILD_FILES or name.startswith(_BUILD_FOLDERS)


def _with_unix_newlines(text: bytes | None) -> bytes | None:
    return text and text.replace(b"\r\n", b"\n")


def _names(output: bytes) -> list[str]:
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


def _text(output: bytes) -> str:
    return os.fsdecode(output).removesuffix("\n")
