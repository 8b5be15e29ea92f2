"""The handler of each system call that names a file. An OSError becomes the call's result."""

import errno
import os
import socket
import stat
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ampcheck.launch.contain.kernel import (
    AT_EMPTY_PATH,
    IOCTL,
    OPEN_FLAGS,
    Call,
    CannotContain,
    compile_filter,
    error,
)
from ampcheck.launch.contain.view import Entry, View

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = -100, 0x100, 0x200, 0x400
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_LSEEK = 8
_FIRST_POSITION = 0x6000_0000
"""Offsets in emulated directory listings start here, to distinguish them from the kernel's."""
_UNIX_FAMILY = struct.pack("H", socket.AF_UNIX)
_LONGEST_SOCKET_PATH = 107


@dataclass(frozen=True)
class PathArgument:
    """The indexes of a call's path argument, and of its directory descriptor and flags."""

    index: int
    folder: int | None = None
    flags: int | None = None
    follow_links: bool = True

    def find(self, view: View, call: Call, follow_links: bool | None = None) -> Entry:
        flags = 0 if self.flags is None else call.arguments[self.flags]
        descriptor = _AT_FDCWD if self.folder is None else call.integer(self.folder)
        if descriptor != _AT_FDCWD and not call.arguments[self.index]:  # as futimens does
            return view.open_file(_link_to(call, descriptor))
        if path := call.path(self.index):
            if follow_links is None:
                follow_links = (self.follow_links or bool(flags & _AT_SYMLINK_FOLLOW)) and not (
                    flags & _AT_SYMLINK_NOFOLLOW
                )
            return _find(view, call, path, follow_links, descriptor)
        if flags & AT_EMPTY_PATH:
            return view.open_file(_link_to(call, descriptor))
        raise error(errno.ENOENT)


def _link_to(call: Call, descriptor: int) -> str:
    return f"/proc/{call.thread}/" + ("cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}")


def _find(
    view: View, call: Call, path: str, follow_links: bool, descriptor: int = _AT_FDCWD
) -> Entry:
    start = "/" if path.startswith("/") else os.readlink(_link_to(call, descriptor))
    return view.find(call.thread, start, path, follow_links)


def _redirect_if_needed(call: Call, index: int, entry: Entry) -> None:
    entry.require_status()
    if entry.is_redirected:
        call.redirect(index, entry.real)


def _read(path: PathArgument, view: View, call: Call) -> None:
    _redirect_if_needed(call, path.index, path.find(view, call))


def _stat(path: PathArgument, output: int, time_offset: int, view: View, call: Call) -> None:
    entry = path.find(view, call)
    _redirect_if_needed(call, path.index, entry)
    # Python's importer detects a new file by its folder's mtime, so report the virtual one. A link
    # count of 1 means that the number of subfolders is unknown.
    if entry.folder and entry.folder.changed_at:
        address, seconds = call.arguments[output], divmod(entry.folder.changed_at, 10**9)
        call.output_patches[address + 16] = struct.pack("I", 1)
        call.output_patches[address + time_offset] = struct.pack("qq", *seconds)


def _open(path: PathArgument, flags_index: int | None, view: View, call: Call) -> None:
    flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
    if flags_index is not None:
        flags = call.arguments[flags_index]
    if flags & os.O_PATH:
        flags &= os.O_NOFOLLOW
    is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    entry = path.find(view, call, follow_links=not (is_exclusive or flags & os.O_NOFOLLOW))
    if is_exclusive or (flags & os.O_CREAT and not entry.status):
        return call.redirect(path.index, view.path_for_creation(entry))
    mode = entry.require_status().st_mode
    if flags & os.O_TMPFILE == os.O_TMPFILE and entry.folder:
        return call.redirect(path.index, view.store.folder_for(entry.folder.path))
    # Writing to a pipe or to a device such as a GPU changes no file.
    if not flags & (os.O_ACCMODE | os.O_TRUNC) or not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
        return _redirect_if_needed(call, path.index, entry)
    if not os.access(entry.real, os.W_OK):
        raise error(errno.EACCES)
    call.redirect(path.index, view.path_for_change(entry, with_content=not flags & os.O_TRUNC))


def _change(path: PathArgument, view: View, call: Call) -> None:
    call.redirect(path.index, view.path_for_change(path.find(view, call)))


def _set_times(path: PathArgument, view: View, call: Call) -> None:
    entry = path.find(view, call)
    call.redirect(path.index, view.path_for_change(entry))
    if entry.folder:
        entry.folder.changed_at = 0


def _change_open_file(number_with_path: int, view: View, call: Call) -> None:
    """Turn a call such as fchmod into its path-based form, applied to a private copy.

    A read-only descriptor refers to the real file, which the call would change.
    """
    entry = view.open_file(_link_to(call, call.integer(0)))
    call.redirect(0, view.path_for_change(entry))
    call.number = number_with_path


def _create(path: PathArgument, view: View, call: Call) -> None:
    call.redirect(path.index, view.path_for_creation(path.find(view, call, follow_links=False)))


def _link(old: PathArgument, new: PathArgument, view: View, call: Call) -> None:
    source = old.find(view, call)
    source.require_status()
    target = new.find(view, call, follow_links=False)
    if target.status or source.folder:
        raise error(errno.EEXIST if target.status else errno.EPERM)
    if (
        view.store.contains(source.real)
        or source.real.startswith("/proc/")
        or view.is_passthrough(source)
    ):
        _redirect_if_needed(call, old.index, source)
        call.redirect(new.index, view.path_for_creation(target))
    else:
        view.link(source, target)
        call.skip(0)


def _remove(path: PathArgument, is_folder: bool, view: View, call: Call) -> None:
    entry = path.find(view, call, follow_links=False)
    if view.is_passthrough(entry):
        return call.redirect(path.index, entry.real)
    view.remove(entry, is_folder)
    call.skip(0)


def _remove_at(view: View, call: Call) -> None:
    _remove(_AT, bool(call.arguments[2] & _AT_REMOVEDIR), view, call)


def _rename(old: PathArgument, new: PathArgument, has_flags: bool, view: View, call: Call) -> None:
    source, target = (
        old.find(view, call, follow_links=False),
        new.find(view, call, follow_links=False),
    )
    if view.is_passthrough(source) and view.is_passthrough(target):
        call.redirect(old.index, source.real)
        return call.redirect(new.index, target.real)
    flags = call.integer(4) if has_flags else 0
    if flags & _RENAME_NOREPLACE and source.status and target.status:
        raise error(errno.EEXIST)
    view.rename(source, target, exchanges=bool(flags & _RENAME_EXCHANGE))
    call.skip(0)


def _list_directory(view: View, call: Call) -> None:
    descriptor = call.integer(0)
    folder = view.folder_at(os.readlink(_link_to(call, descriptor)))
    if not (folder.changes or folder.copy):
        return
    position = int(Path(f"/proc/{call.thread}/fdinfo/{descriptor}").read_bytes().split()[1])
    start = position and position - _FIRST_POSITION
    if not 0 <= start <= len(folder.listed):
        return
    records = bytearray()
    for after, name, status in view.listing(folder, start):
        text = os.fsencode(name)
        size = (len(text) + 27) & ~7
        if len(records) + size > call.integer(2):
            break
        position, kind = _FIRST_POSITION + after, status.st_mode >> 12
        records += struct.pack(f"QqHB{size - 19}s", status.st_ino, position, size, kind, text)
    call.write(call.arguments[1], bytes(records))
    # The descriptor itself keeps the position, so that rewinding and duplicating it work.
    call.number, call.result = _LSEEK, len(records)
    call.arguments[1:3] = position, os.SEEK_SET


def _getcwd(view: View, call: Call) -> None:
    real = os.readlink(_link_to(call, _AT_FDCWD))
    if (path := view.folder_at(real).path or "/") != real:
        text = os.fsencode(path) + b"\0"
        if len(text) > call.arguments[1]:
            raise error(errno.ERANGE)
        call.write(call.arguments[0], text)
        call.skip(len(text))


def _socket_address(creates: bool, view: View, call: Call) -> None:
    address = call.read(call.arguments[1], min(max(call.integer(2), 0), 128))
    path = os.fsdecode(address[2:].partition(b"\0")[0])
    if not (address.startswith(_UNIX_FAMILY) and path):
        return
    entry = _find(view, call, path, follow_links=not creates)
    if creates and entry.status:
        raise error(errno.EADDRINUSE)
    if creates or (entry.require_status() and entry.is_redirected):
        real = view.path_for_creation(entry) if creates else entry.real
        if (length := len(os.fsencode(real))) > _LONGEST_SOCKET_PATH:
            raise CannotContain(f"use the socket {path} (TMPDIR's path is too long for sockets)")
        call.redirect(1, real, header=_UNIX_FAMILY)
        call.arguments[2] = len(_UNIX_FAMILY) + length + 1


def _set_attribute_flags(view: View, call: Call) -> None:
    real = os.readlink(_link_to(call, call.integer(0)))
    if not view.store.contains(real):
        raise CannotContain(f"set the attribute flags of {real}")


def _refuse(name: str, view: View, call: Call) -> None:
    raise CannotContain(f"call {name}")


_FIRST, _SECOND = PathArgument(0), PathArgument(1)
_LINK_ITSELF = PathArgument(0, follow_links=False)
_AT, _SECOND_AT = PathArgument(1, folder=0), PathArgument(3, folder=2)

_READS: dict[int, Callable[[View, Call], None]] = {
    4: partial(_stat, _FIRST, 1, 88),  # stat
    6: partial(_stat, _LINK_ITSELF, 1, 88),  # lstat
    262: partial(_stat, PathArgument(1, 0, flags=3), 2, 88),  # newfstatat
    332: partial(_stat, PathArgument(1, 0, flags=2), 4, 112),  # statx
    # access, execve, chdir, statfs, getxattr, listxattr
    **dict.fromkeys((21, 59, 80, 137, 191, 194), partial(_read, _FIRST)),
    # readlink, lgetxattr, llistxattr
    **dict.fromkeys((89, 192, 195), partial(_read, _LINK_ITSELF)),
    254: partial(_read, _SECOND),  # inotify_add_watch
    267: partial(_read, PathArgument(1, 0, follow_links=False)),  # readlinkat
    269: partial(_read, _AT),  # faccessat
    439: partial(_read, PathArgument(1, 0, flags=3)),  # faccessat2
    322: partial(_read, PathArgument(1, 0, flags=4)),  # execveat
    79: _getcwd,  # getcwd
    42: partial(_socket_address, False),  # connect
}
_OTHERS: dict[int, Callable[[View, Call], None]] = {
    2: partial(_open, _FIRST, 1),  # open
    85: partial(_open, _FIRST, None),  # creat
    257: partial(_open, _AT, 2),  # openat
    # truncate, chmod, chown, setxattr, removexattr
    **dict.fromkeys((76, 90, 92, 188, 197), partial(_change, _FIRST)),
    # lchown, lsetxattr, lremovexattr
    **dict.fromkeys((94, 189, 198), partial(_change, _LINK_ITSELF)),
    260: partial(_change, PathArgument(1, 0, flags=4)),  # fchownat
    268: partial(_change, _AT),  # fchmodat
    132: partial(_set_times, _FIRST),  # utime
    235: partial(_set_times, _FIRST),  # utimes
    261: partial(_set_times, _AT),  # futimesat
    280: partial(_set_times, PathArgument(1, 0, flags=3)),  # utimensat
    91: partial(_change_open_file, 90),  # fchmod
    93: partial(_change_open_file, 92),  # fchown
    190: partial(_change_open_file, 188),  # fsetxattr
    199: partial(_change_open_file, 197),  # fremovexattr
    83: partial(_create, _FIRST),  # mkdir
    133: partial(_create, _FIRST),  # mknod
    258: partial(_create, _AT),  # mkdirat
    259: partial(_create, _AT),  # mknodat
    88: partial(_create, _SECOND),  # symlink
    266: partial(_create, PathArgument(2, folder=1)),  # symlinkat
    86: partial(_link, _LINK_ITSELF, _SECOND),  # link
    265: partial(_link, PathArgument(1, 0, flags=4, follow_links=False), _SECOND_AT),  # linkat
    84: partial(_remove, _FIRST, True),  # rmdir
    87: partial(_remove, _FIRST, False),  # unlink
    263: _remove_at,  # unlinkat
    82: partial(_rename, _FIRST, _SECOND, False),  # rename
    264: partial(_rename, _AT, _SECOND_AT, False),  # renameat
    316: partial(_rename, _AT, _SECOND_AT, True),  # renameat2
    217: _list_directory,  # getdents64
    49: partial(_socket_address, True),  # bind
    IOCTL: _set_attribute_flags,
    155: partial(_refuse, "pivot_root"),
    161: partial(_refuse, "chroot"),
    163: partial(_refuse, "acct"),
    165: partial(_refuse, "mount"),
    166: partial(_refuse, "umount"),
    167: partial(_refuse, "swapon"),
    304: partial(_refuse, "open_by_handle_at"),
    308: partial(_refuse, "setns"),
    429: partial(_refuse, "move_mount"),
}
HANDLERS = _READS | _OTHERS


def initial_filter() -> bytes:
    return compile_filter(_OTHERS, stops_reads=False)


def filter_for_reads() -> bytes:
    """Return the filter that is added at the job's first change.

    Until then reads need no redirection, so imports run at full speed.
    """
    return compile_filter([*_READS, *OPEN_FLAGS], stops_reads=True)
