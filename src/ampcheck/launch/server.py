"""The parent of ranks: it forks them on request, reports how each ends, and outlives none.

The fork launcher keeps one server, with Paddle imported, for all its jobs. Under
`paddle.distributed.launch` each worker is a server for one rank, since only a parent can learn
the signal that killed a process. Either way it ends its ranks when the launcher's socket closes,
however the launcher died.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from typing import Any, NoReturn

from ampcheck.launch import rank
from ampcheck.launch.channel import Channel
from ampcheck.launch.processes import die_with_parent, send_signal

_IMPORTED_ON_FIRST_USE = (
    "paddle.distributed.auto_parallel.fully_shard_fusion",
    "paddle.optimizer.fusion_utils",
)


def main(descriptor: str) -> NoReturn:
    os.setpgid(0, 0)  # Ctrl-C is the launcher's to handle
    serve(Channel(socket.socket(fileno=int(descriptor))))


def serve(launcher: Channel) -> NoReturn:
    # With more ranks than cores, waking ranks otherwise preempt one another at every message.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    server = _Server(launcher)
    try:
        server.run()
    except BaseException:
        traceback.print_exc()
    finally:
        server.end_ranks()
        os._exit(0)  # the interpreter takes a second to take Paddle apart


class _Server:
    def __init__(self, launcher: Channel) -> None:
        self._launcher = launcher
        self._ranks: dict[int, int] = {}  # by process id
        self._child_ended, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        poller = select.poll()
        poller.register(self._launcher, select.POLLIN)
        poller.register(self._child_ended, select.POLLIN)
        while not self._launcher.ended:
            for descriptor, _ in poller.poll():
                if descriptor == self._child_ended:
                    os.read(descriptor, 4096)
                    self._reap()
                else:
                    for word, value in self._launcher.receive_ready():
                        self._obey(word, value)

    def end_ranks(self) -> None:
        for pid in self._ranks:
            send_signal(-pid, signal.SIGKILL)
        for pid in self._ranks:
            os.waitpid(pid, 0)

    def _obey(self, word: str, value: Any) -> None:
        if word == "warm":
            try:
                _warm(value)
            except Exception as error:
                self._launcher.send("raised", rank.describe_error(error))
        elif word == "ping":
            self._launcher.send("ready")
        else:
            self._fork(value)

    def _fork(self, order: dict[str, Any]) -> None:
        channel, output = self._launcher.files.popleft(), self._launcher.files.popleft()
        server = os.getpid()
        pid = os.fork()
        if pid == 0:
            try:
                self._become_rank(server, channel, output)
                rank.live(Channel(socket.socket(fileno=channel)), order)
            finally:
                os._exit(0)
        # A group of its own, so that whatever the rank starts can be ended with it.
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        os.close(channel)
        os.close(output)
        self._ranks[pid] = order["rank"]
        self._launcher.send("started", [order["rank"], pid])

    def _become_rank(self, server: int, channel: int, output: int) -> None:
        os.setpgid(0, 0)
        die_with_parent(server)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.set_inheritable(channel, False)
        for descriptor in (output, self._child_ended, self._wake):
            os.close(descriptor)
        self._launcher.close()

    def _reap(self) -> None:
        for pid in list(self._ranks):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                send_signal(-pid, signal.SIGKILL)  # before the id is free for another process
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                self._launcher.send("exited", [self._ranks.pop(pid), code])


def _warm(preload: list[str]) -> None:
    """Do once what every rank would do. Nothing here may start a thread: forks lose them."""
    gc.disable()  # imports make next to no garbage, and collecting slows them by a tenth
    # Paddle imports httpx, which imports its optional command line: an eighth of the whole wait.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    rank.import_paddle("cpu", loopback_only=True)
    del sys.modules["httpx._main"]
    for module in (*_IMPORTED_ON_FIRST_USE, *preload):
        # A rank that needs the module meets the same error, and fails only its own job.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    with contextlib.suppress(OSError):  # Paddle loads it at the first matmul, if its build has it
        ctypes.CDLL(os.path.join(*sys.modules["paddle"].__path__, "libs", "libmklml_intel.so"))
    sys.stdout.flush()
    # Under coverage.py, each rank would otherwise save all the lines of these imports again.
    if (coverage := sys.modules.get("coverage")) and (measuring := coverage.Coverage.current()):
        measuring.save()
    gc.freeze()  # or each rank's first collection copies every page of the heap
    gc.enable()
