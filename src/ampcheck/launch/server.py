"""The fork server: it forks ranks on request, reports their exits, and kills them when it exits.

The fork launcher keeps one server, with Paddle imported, for all its jobs. Under
`paddle.distributed.launch` each worker is a server for one rank of each job, since only a parent
can learn the signal that killed a process. A server exits when the launcher's socket closes,
however the launcher died.
"""

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import sys
import traceback
from typing import NoReturn

from ampcheck import codec
from ampcheck.launch import heap, rank
from ampcheck.launch.channel import Channel
from ampcheck.launch.messages import RankSpec
from ampcheck.launch.processes import die_with_parent, send_signal

_IMPORTED_ON_FIRST_USE = (
    "paddle.distributed.auto_parallel.fully_shard_fusion",
    "paddle.optimizer.fusion_utils",
)


def main(descriptor: str) -> NoReturn:
    os.setpgid(0, 0)  # leave Ctrl-C to the launcher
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
        os._exit(0)  # a normal exit takes a second to unload Paddle


class _Server:
    def __init__(self, launcher: Channel) -> None:
        self._launcher = launcher
        self._ranks: dict[int, int] = {}  # rank numbers by process id
        self._child_ended, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        while not self._launcher.ended:
            poller = select.poll()
            for descriptor in (self._launcher.fileno(), self._child_ended):
                poller.register(descriptor, select.POLLIN)
            if poller.poll()[0][0] == self._child_ended:
                os.read(self._child_ended, 4096)
                self._reap()
            else:
                for kind, value in self._launcher.receive_ready():
                    self._handle_message(kind, value)

    def end_ranks(self) -> None:
        for pid in self._ranks:
            send_signal(-pid, signal.SIGKILL)
        for pid in self._ranks:
            os.waitpid(pid, 0)

    def _handle_message(self, kind: str, value: object) -> None:
        if kind == "warm":
            try:
                _preload(codec.convert(value, list[str]))
            except Exception as error:
                self._launcher.send("raised", rank.describe_error(error))
        elif kind == "ping":
            self._launcher.send("ready")
        else:
            self._start(codec.convert(value, RankSpec))

    def _start(self, spec: RankSpec) -> None:
        files = self._launcher.files.popleft(), self._launcher.files.popleft()
        server = os.getpid()
        pid = os.fork()
        if pid == 0:
            try:
                self._set_up_child(server)
                rank.run_job(*files, spec)
            finally:
                os._exit(0)
        # Give the rank its own process group, so that its children can be killed with it.
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        for descriptor in files:
            os.close(descriptor)
        self._ranks[pid] = spec["rank"]
        self._launcher.send("started", [spec["rank"], pid])

    def _set_up_child(self, server: int) -> None:
        os.setpgid(0, 0)
        die_with_parent(server)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._child_ended)
        os.close(self._wake)
        self._launcher.close()

    def _reap(self) -> None:
        for pid in list(self._ranks):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                send_signal(-pid, signal.SIGKILL)  # before the id is free for another process
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                self._launcher.send("exited", [self._ranks.pop(pid), code])


def _preload(preload: list[str]) -> None:
    """Import once what every rank needs. Nothing here may start a thread, as forks lose threads."""
    gc.disable()  # imports make little garbage, and collecting slows them by a tenth
    # Paddle imports httpx, which imports its optional command line: an eighth of the whole wait.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    rank.import_paddle("cpu", loopback_only=True, preload=[*_IMPORTED_ON_FIRST_USE, *preload])
    del sys.modules["httpx._main"]
    with contextlib.suppress(OSError):  # Paddle loads it at the first matmul, if its build has it
        ctypes.CDLL(os.path.join(*sys.modules["paddle"].__path__, "libs", "libmklml_intel.so"))
    sys.stdout.flush()
    # Under coverage.py, each rank would otherwise save all the lines of these imports again.
    if (coverage := sys.modules.get("coverage")) and (measuring := coverage.Coverage.current()):
        measuring.save()
    heap.freeze()
    gc.enable()
