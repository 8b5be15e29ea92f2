"""The process that traces one job's ranks. It cleans up even if the launcher is killed."""

import contextlib
import errno
import os
import re
import select
import signal
import site
import socket
import sysconfig
import threading
from pathlib import Path

from ampcheck import codec
from ampcheck.errors import SetupError
from ampcheck.launch.channel import Channel
from ampcheck.launch.contain import calls, kernel
from ampcheck.launch.contain.store import Store
from ampcheck.launch.contain.view import View
from ampcheck.launch.processes import is_same_user, send_signal

_ALL_THREADS = 0x40000000  # __WALL
_AT_CALL = signal.SIGTRAP | 0x80
"""The stop on entering a system call, and on returning from it."""


def main(descriptor: str, ranks: str, *writable: str) -> None:
    os.setpgid(0, 0)
    for number in (signal.SIGTERM, signal.SIGHUP):  # it ends when the launcher does
        signal.signal(number, signal.SIG_IGN)
    launcher = Channel(socket.socket(fileno=int(descriptor)))
    if not launcher.receive():
        return
    with contextlib.closing(Store()) as store:
        tracer = _Tracer(View(store, writable), launcher)
        launcher.send("ready")
        try:
            with socket.socket(fileno=launcher.files.pop()) as listener:
                tracer.attach(listener, int(ranks))
            tracer.run()
            store.check_disk_space()
        except SetupError as error:
            tracer.refusal = tracer.refusal or str(error)
    launcher.send("ended", tracer.refusal.encode(errors="replace").decode())


def _library_bytecode() -> str:
    """Return a pattern for the bytecode files of installed packages, which are really written.

    Otherwise every run would compile a freshly installed Paddle again.
    """
    packages = [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[2])]
    libraries = [*packages, sysconfig.get_path("stdlib")]
    folders = "|".join(re.escape(os.path.realpath(folder)) for folder in libraries)
    return rf"({folders})/(.*/)?__pycache__(/[^/]*\.pyc[.\d]*)?"


class _Tracer:
    def __init__(self, view: View, launcher: Channel) -> None:
        self.refusal = ""
        self._view = view
        self._launcher = launcher
        self._threads: set[int] = set()
        self._with_reads_filtered: set[int] = set()
        self._filter_for_reads = calls.filter_for_reads()
        self._unfinished: dict[int, kernel.Call] = {}
        self._is_ending = False
        view.creatable_patterns.append(_library_bytecode())

    def attach(self, listener: socket.socket, ranks: int) -> None:
        while len(self._threads) < ranks:
            if self._launcher.socket in select.select([self._launcher.socket, listener], [], [])[0]:
                return
            with contextlib.closing(Channel(listener.accept()[0])) as rank:
                rank.send("tracer", os.getpid())
                if is_same_user(rank.socket) and (request := rank.receive()):
                    self._seize(*codec.convert(request[1], tuple[int, bytes]))
                    rank.send("traced")

    def _seize(self, pid: int, coverage_file: bytes) -> None:
        try:
            kernel.seize(pid)
        except OSError as error:
            raise SetupError(
                "the script was not run: containing its writes needs ptrace, which was refused "
                f"({error.strerror}). Run without a debugger or strace, with "
                "kernel.yama.ptrace_scope at 0 or 1, in a container that allows ptrace."
            ) from error
        self._threads.add(pid)
        if coverage_file:
            self._view.creatable_patterns.append(re.escape(os.fsdecode(coverage_file)) + r"\..*")

    def run(self) -> None:
        """Return once every traced process has ended."""

        def end_with_job() -> None:
            self._launcher.receive()
            self._kill_all()

        threading.Thread(target=end_with_job, daemon=True).start()
        while True:
            try:
                thread, status = os.waitpid(-1, _ALL_THREADS)
            except ChildProcessError:
                return
            if not os.WIFSTOPPED(status):
                self._forget(thread)
                kernel.memory_of.cache_clear()
                continue
            self._threads.add(thread)
            try:
                if self._is_ending:
                    send_signal(thread, signal.SIGKILL)
                else:
                    self._handle_stop(thread, os.WSTOPSIG(status), status >> 16)
            except (ProcessLookupError, FileNotFoundError):
                pass  # it was killed while it was stopped
            except SetupError as error:
                self.refusal = str(error)
                self._kill_all()

    def _kill_all(self) -> None:
        self._is_ending = True
        for thread in list(self._threads):
            send_signal(thread, signal.SIGKILL)

    def _handle_stop(self, thread: int, number: int, event: int) -> None:
        if event == kernel.EVENT_EXEC:
            kernel.memory_of.cache_clear()
            former = kernel.id_before_exec(thread)  # exec gives a thread its leader's id
            self._forget(former)
            self._forget(thread)
            self._threads.add(thread)
        lacks_filter = self._view.has_changes and thread not in self._with_reads_filtered
        if event == kernel.EVENT_STOP and number != signal.SIGTRAP:
            kernel.ptrace(kernel.LISTEN, thread)  # it stays stopped until SIGCONT
        elif number != _AT_CALL and event in (0, kernel.EVENT_STOP):  # it is between calls
            kernel.restart_if_interrupted(thread)
            request = kernel.CONTINUE_TO_CALL if lacks_filter else kernel.CONTINUE
            kernel.ptrace(request, thread, 0 if event else number)
        elif number == _AT_CALL and thread not in self._unfinished:
            self._with_reads_filtered.add(thread)
            self._resume(kernel.FilterCall(thread, self._filter_for_reads))
        else:
            if lacks_filter:
                kernel.ptrace(kernel.INTERRUPT, thread)  # this stop consumed the previous interrupt
            if event == kernel.EVENT_SECCOMP:
                self._handle_call(kernel.Call(thread))
            elif number == _AT_CALL:
                self._unfinished.pop(thread).finish()
            else:
                kernel.ptrace(kernel.CONTINUE, thread)

    def _handle_call(self, call: kernel.Call) -> None:
        if call.number not in calls.HANDLERS:
            raise kernel.CannotContain("make a 32-bit system call")
        had_changes = self._view.has_changes
        try:
            calls.HANDLERS[call.number](self._view, call)
        except OSError as error:
            call.skip(-(error.errno or errno.EIO))
        if self._view.has_changes and not had_changes:
            for thread in self._threads:  # each stops before its next call, to get the filter
                with contextlib.suppress(ProcessLookupError):
                    kernel.ptrace(kernel.INTERRUPT, thread)
        self._resume(call)
        self._view.store.delete_discarded(
            [path for other in self._unfinished.values() for path in other.paths]
        )

    def _resume(self, call: kernel.Call) -> None:
        if call.resume():
            self._unfinished[call.thread] = call

    def _forget(self, thread: int) -> None:
        self._threads.discard(thread)
        self._with_reads_filtered.discard(thread)
        self._unfinished.pop(thread, None)
