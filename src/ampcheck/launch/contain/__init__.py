"""Runs a job so that it changes no existing file, without mounts, namespaces or privileges.

A seccomp filter stops each system call that names a file. One process for each job traces the
ranks and their children, and points those calls at a private view of the files.
"""

import contextlib
import os
import socket
import sys
import uuid
from collections.abc import Iterator, Sequence

from ampcheck import codec
from ampcheck.errors import SetupError
from ampcheck.launch.channel import Channel
from ampcheck.launch.child import Child
from ampcheck.launch.contain import calls, kernel


@contextlib.contextmanager
def contained(ranks: int, writable: Sequence[str]) -> Iterator[str]:
    """Start the tracer, and yield the address that each rank passes to `enter`.

    If the tracer stopped the job, its reason replaces the job's own failure.
    """
    if (machine := os.uname().machine) != "x86_64":
        raise SetupError(
            f"the script's writes can be contained only on x86-64, and this is {machine}. "
            "`ampcheck launch` runs the script with real writes."
        )
    address = f"\0ampcheck-{uuid.uuid4().hex}"
    folders = [os.path.abspath(folder) for folder in writable]
    tracer = Child(
        "the process that contains writes", f"{__name__}.tracer", [str(ranks), *folders], os.environ
    )
    with contextlib.closing(tracer):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(ranks)
            tracer.channel.send("listen", None, [listener.fileno()])
        # Ranks that waited for the tracer to start would look stalled.
        tracer.wait_for(tracer.channel)
        if not tracer.channel.receive():
            raise tracer.failure()
        try:
            yield address
        except Exception:
            _finish(tracer)
            raise
        _finish(tracer)


def _finish(tracer: Child) -> None:
    tracer.channel.send("end")
    answer = tracer.channel.receive()
    if answer is None:
        raise tracer.failure()
    if answer[1]:
        raise SetupError(answer[1]) from None


def enter(address: str) -> None:
    """Contain this process, which must have one thread, and all that it starts."""
    # Under coverage.py, the rank must still be able to save its data.
    coverage = sys.modules.get("coverage")
    measuring = coverage and coverage.Coverage.current()
    data_file = os.path.realpath(measuring.config.data_file) if measuring else ""
    with contextlib.closing(Channel(socket.socket(socket.AF_UNIX))) as tracer:
        tracer.socket.connect(address)
        if greeting := tracer.receive():
            kernel.allow_tracer(codec.convert(greeting[1], int))
            tracer.send("trace", [os.getpid(), os.fsencode(data_file)])
        if not tracer.receive():
            raise SetupError("the process that contains writes has ended")
    try:
        kernel.install_filter(calls.initial_filter())
    except OSError as error:
        raise SetupError(
            f"the script was not run: containing its writes needs a seccomp filter, which this "
            f"system refuses ({error.strerror}). Use Linux 4.8 or later with seccomp enabled."
        ) from error
