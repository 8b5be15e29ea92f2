"""Helpers for Linux processes, shared by the launchers and their children."""

import contextlib
import ctypes
import os
import signal
import socket
import struct
import sys
from collections.abc import Iterator

_PR_SET_PDEATHSIG = 1


def python_command(module: str, *arguments: str) -> list[str]:
    """Return a command that calls `module.main(*arguments)` with this process's `sys.path`."""
    # Not `-m`, which would let the current folder shadow what this process imports.
    path = [os.path.abspath(entry) for entry in sys.path]
    code = f"import sys; sys.path[:] = {path!a}; import {module} as m; m.main(*sys.argv[1:])"
    return [sys.executable, "-c", code, *arguments]


def die_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # the parent died before the prctl call
        os._exit(1)


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the peer runs as this user. Anyone can connect to an abstract Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def send_signal(pid: int, number: int) -> None:
    """Signal a process, or a group if `pid` is negative. Do nothing if it has already exited."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def describe_exit(code: int) -> str:
    """Describe an exit code, which is negative for a signal, as in `subprocess`."""
    return f"exited with status {code}" if code >= 0 else f"was killed by {signal_name(-code)}"


def signal_name(number: int) -> str:
    return {member.value: member.name for member in signal.Signals}.get(number, f"signal {number}")


@contextlib.contextmanager
def reserved_port(host: str = "127.0.0.1") -> Iterator[int]:
    """Yield a port on which a child can listen, and which the kernel assigns to nobody else.

    A socket that is bound but not listening shares its port with one that asks for it by number
    and also sets SO_REUSEADDR, as Paddle's servers do.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]
