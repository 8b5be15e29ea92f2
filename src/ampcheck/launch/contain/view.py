"""The files as a contained job sees them: the real ones, with the job's changes laid over them.

Names are changed only in memory, so a rename or removal costs nothing. A real file is copied to
the store before its first change. Its hard links share that copy.
"""

import errno
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ampcheck.launch.contain.kernel import CannotContain, error
from ampcheck.launch.contain.store import Store

_MAX_LINKS, _MAX_NAME_BYTES = 40, 255
_LINK_TO_OPEN_FILE = re.compile(r"/proc/\d+/(task/\d+/)?(fd/\d+|cwd|root|exe|map_files/.*|ns/.*)")


@dataclass(eq=False)
class Folder:
    real: str
    """Empty for the root."""
    parent: "Folder | None"
    name: str
    changes: dict[str, str | None] = field(default_factory=dict)
    """The real path of each name that the job has added, and None for each that it removed."""
    changed_at: int = 0
    copy: str = ""
    """The folder in the store that holds this one's attributes, once the job has changed them."""
    subfolders: dict[str, "Folder"] = field(default_factory=dict)
    """Caches the lookups of subfolders."""
    listed: dict[str, None] = field(default_factory=dict)
    """Every name that it has had. Names are only appended, so offsets in a listing stay valid."""

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}" if self.parent else ""


@dataclass
class Entry:
    """A name in a folder, and the real file behind it. Without `status`, it does not exist."""

    parent: Folder
    name: str
    real: str
    status: os.stat_result | None
    is_redirected: bool
    """Whether the kernel would resolve the same path to another file."""
    folder: Folder | None = None

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}"

    def require_status(self) -> os.stat_result:
        if self.status is None:
            raise error(errno.ENOENT)
        return self.status


class View:
    def __init__(self, store: Store, writable: Sequence[str]) -> None:
        self.store = store
        self.has_changes = False
        self.creatable_patterns: list[str] = []
        """Patterns of paths at which new files are really created.

        Existing files stay protected.
        """
        self._added: set[str] = set()
        self._writable = tuple(f"{os.path.realpath(folder)}/" for folder in writable)
        # These change without the view's knowledge.
        self._volatile_prefixes = ("/proc/", *self._writable)
        self._direct_folders: dict[tuple[str, str], Folder] = {}  # a cache, by start and path
        self._root = Folder("", None, "")
        self._folders = {"": self._root, "/": self._root}  # by real path
        self._copies: dict[tuple[int, int], str] = {}  # by device and inode
        # The writable folders are hidden from listings and reachable only by their full paths, so
        # that a script's `rm -r` cannot delete them.
        self._hidden: dict[str, Folder] = {}
        for path in writable:
            folder = self._hidden[f"{path}/"] = self.folder_at(os.path.realpath(path))
            (folder.parent or folder).changes[folder.name] = None

    def folder_at(self, real: str) -> Folder:
        """Return the folder with this real path, even if the job has since renamed it."""
        if not real.startswith("/"):
            raise error(errno.ENOTDIR)
        if real not in self._folders:
            above, name = os.path.split(real)
            self._folders[real] = Folder(real, self.folder_at(above), name)
        return self._folders[real]

    def find(self, thread: int, start: str, path: str, follow_links: bool) -> Entry:
        """Resolve `path` as the kernel would for `thread`, from the real folder `start`."""
        above, _, name = path.rpartition("/")
        known = self._direct_folders.get((start, above))
        if known and name and name not in known.changes:
            entry = self.entry(known, name)
            if not (entry.status and stat.S_ISLNK(entry.status.st_mode)):
                entry.is_redirected |= name == ".."
                return entry
        return self._walk(thread, start, path, follow_links)

    def _walk(self, thread: int, start: str, path: str, follow_links: bool) -> Entry:
        folder, key = self.folder_at(start), (start, path.rpartition("/")[0])
        may_cache = not path.endswith("/")
        for prefix, hidden in self._hidden.items():
            if f"{path}/".startswith(prefix):
                folder, path = hidden, path[len(prefix) :]
                may_cache = False
        names = [name for name in reversed(path.split("/")) if name] or ["."]
        is_redirected, links = bool(folder.copy), 0
        while True:
            name = names.pop()
            if not names and may_cache:
                may_cache = False
                if not (is_redirected or folder.real.startswith(self._volatile_prefixes)):
                    self._direct_folders[key] = folder
            is_redirected = is_redirected or name in folder.changes or name == ".."
            if names and name in folder.subfolders:
                folder = folder.subfolders[name]
                continue
            entry = self.entry(folder, name)
            if entry.status and stat.S_ISLNK(entry.status.st_mode) and (names or follow_links):
                if (links := links + 1) > _MAX_LINKS:
                    raise error(errno.ELOOP)
                may_cache = may_cache and not entry.real.startswith(self._volatile_prefixes)
                if not _LINK_TO_OPEN_FILE.fullmatch(entry.real):
                    target = _read_link(entry.real, thread)
                    folder = self._root if target.startswith("/") else folder
                    names += [name for name in reversed(target.split("/")) if name] or ["."]
                    continue
                entry = self.open_file(entry.real)
            if not names:
                if path.endswith("/") and entry.status and not entry.folder:
                    raise error(errno.ENOTDIR)
                entry.is_redirected |= is_redirected
                return entry
            if not entry.folder:
                raise error(errno.ENOTDIR if entry.status else errno.ENOENT)
            folder = entry.folder

    def entry(self, parent: Folder, name: str) -> Entry:
        if name in (".", ".."):
            folder = parent if name == "." else parent.parent or parent
            real = folder.copy or folder.real or "/"
            return Entry(parent, name, real, os.lstat(real), bool(folder.copy), folder)
        real = parent.changes.get(name, f"{parent.real}/{name}") or ""
        try:
            status = os.lstat(real)
        except FileNotFoundError:
            return Entry(parent, name, real, None, False)
        entry = self._with_copy(Entry(parent, name, real, status, False), status)
        if stat.S_ISDIR(status.st_mode):
            entry.folder = self._folders.setdefault(real, Folder(real, parent, name))
            if not real.startswith(self._volatile_prefixes):
                parent.subfolders[name] = entry.folder
        return entry

    def open_file(self, link: str) -> Entry:
        """Return the file behind a link such as /proc/1/fd/3."""
        real, status = os.readlink(link), os.stat(link)
        if stat.S_ISDIR(status.st_mode):
            return self.entry(self.folder_at(real), ".")
        if not (real.startswith("/") and status.st_nlink) or self.store.contains(real):
            return Entry(self._root, link[1:], link, status, False)
        above, name = os.path.split(real)
        return self._with_copy(Entry(self.folder_at(above), name, real, status, False), status)

    def _with_copy(self, entry: Entry, status: os.stat_result) -> Entry:
        copy = self._copies.get((status.st_dev, status.st_ino))
        if copy and not self.store.contains(entry.real):  # the inode's number may have been reused
            entry.real, entry.is_redirected = copy, True
        return entry

    def listing(self, folder: Folder, start: int = 0) -> Iterator[tuple[int, str, os.stat_result]]:
        """Yield each name from position `start` on, with the next position and its status."""
        if not start:
            names = [".", "..", *os.listdir(folder.real or "/"), *folder.changes]
            folder.listed |= dict.fromkeys(names)
        for position, name in enumerate(list(folder.listed)[start:], start + 1):
            if status := self.entry(folder, name).status:
                yield position, name, status

    def is_passthrough(self, entry: Entry) -> bool:
        """Return whether changes to this name go to the real file system."""
        if entry.name in entry.parent.changes:
            return False
        if not entry.status and any(
            re.fullmatch(allowed, entry.real) for allowed in self.creatable_patterns
        ):
            self._added.add(entry.real)
        return entry.real in self._added or entry.real.startswith(self._writable)

    def path_for_change(self, entry: Entry, with_content: bool = True) -> str:
        """Return the real path at which an existing file may be changed, copying it if need be."""
        status = entry.require_status()
        if entry.real.startswith(("/sys/", "/proc/sys")):
            raise CannotContain(f"change the kernel's setting {entry.real}")
        if (
            self.store.contains(entry.real)
            or entry.real.startswith("/proc/")
            or self.is_passthrough(entry)
        ):
            return entry.real
        if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            raise CannotContain(f"change the special file {entry.real}")
        copy = self.store.copy(entry.real, status, with_content)
        self._copies[status.st_dev, status.st_ino] = copy
        self.has_changes = True
        if entry.folder:
            entry.folder.copy = copy
            self._folders[copy] = entry.folder
        return copy

    def path_for_creation(self, entry: Entry) -> str:
        """Return the real path at which the kernel may create a new file."""
        if entry.status:
            raise error(errno.EEXIST)
        if self.is_passthrough(entry):
            return entry.real
        # If two threads create it at once, both get the same path, and the kernel picks the winner.
        real = entry.parent.changes.get(entry.name) or self.store.new_path(entry.path)
        self._set(entry, real)
        return real

    def link(self, source: Entry, target: Entry) -> None:
        """Add a hard link to one of the user's files, without copying it."""
        if self.is_passthrough(target):
            raise error(errno.EXDEV)
        self._set(target, source.real)

    def remove(self, entry: Entry, is_folder: bool) -> None:
        self._check_removable(entry, is_folder)
        self._replace(entry, None)

    def rename(self, source: Entry, target: Entry, exchanges: bool) -> None:
        status = source.require_status()
        if self.is_passthrough(source) or self.is_passthrough(target):
            raise error(errno.EXDEV)
        if {source.name, target.name} & {".", ".."}:
            raise error(errno.EBUSY)
        if source.real == target.real or (
            target.status and os.path.samestat(status, target.status)
        ):
            return
        moves = [(source, target), (target, source)] if exchanges else [(source, target)]
        for old, new in moves:
            old.require_status()
            self._check_writable(old.parent)
            if new.path.startswith(f"{old.path}/"):
                raise error(errno.EINVAL)
            if old.path.startswith(f"{new.path}/"):
                raise error(errno.ENOTEMPTY)
        moved = source.parent.changes.get(source.name) or f"{source.parent.real}/{source.name}"
        if exchanges:
            other = target.parent.changes.get(target.name) or f"{target.parent.real}/{target.name}"
            self._set(target, moved)
            self._set(source, other)
        else:
            if target.status:
                self._check_removable(target, bool(source.folder))
            self._replace(target, moved)
            self._set(source, None)
        for old, new in moves:
            if old.folder:
                old.folder.parent, old.folder.name = new.parent, new.name

    def _check_removable(self, entry: Entry, is_folder: bool) -> None:
        entry.require_status()
        if is_folder != bool(entry.folder):
            raise error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if entry.name in (".", ".."):
            raise error(errno.EINVAL)
        if entry.folder and any(
            name not in (".", "..") for _, name, _ in self.listing(entry.folder)
        ):
            raise error(errno.ENOTEMPTY)

    def _replace(self, entry: Entry, real: str | None) -> None:
        former = entry.parent.changes.get(entry.name)
        self._set(entry, real)
        if former and self.store.contains(former) and not entry.folder:
            self.store.discard(former)

    def _set(self, entry: Entry, real: str | None) -> None:
        if len(os.fsencode(entry.name)) > _MAX_NAME_BYTES:
            raise error(errno.ENAMETOOLONG)
        folder = entry.parent
        self._check_writable(folder)
        folder.changes[entry.name] = real
        folder.subfolders.pop(entry.name, None)
        self._direct_folders.clear()
        self.has_changes = True
        folder.changed_at = time.time_ns()

    def _check_writable(self, folder: Folder) -> None:
        if not os.access(folder.copy or folder.real or "/", os.W_OK | os.X_OK):
            raise error(errno.EACCES)


def _read_link(real: str, thread: int) -> str:
    own = {"/proc/self": f"{thread}", "/proc/thread-self": f"{thread}/task/{thread}"}
    return own.get(real) or os.readlink(real)
