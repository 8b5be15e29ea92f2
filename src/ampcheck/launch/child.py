"""A helper process of a launcher. The end of its output is kept for error messages."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence

from ampcheck.errors import SetupError
from ampcheck.launch.channel import Channel
from ampcheck.launch.processes import describe_exit, python_command, send_signal

# Long enough to compile cpu_half and import Paddle on a heavily loaded machine.
SECONDS_TO_START = 900.0
SECONDS_TO_END = 60.0
_TAIL_BYTES = 4000


class Child:
    """Runs `module.main(descriptor, *arguments)`, which must end when that socket closes."""

    def __init__(
        self, name: str, module: str, arguments: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        self._name = name
        self._tail = b""
        parent_end, child_end = socket.socketpair()
        self.channel = Channel(parent_end)
        with child_end:
            try:
                self._process = subprocess.Popen(
                    python_command(module, str(child_end.fileno()), *arguments),
                    env=environment,
                    pass_fds=[child_end.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                )
            except OSError as error:
                parent_end.close()
                raise SetupError(f"cannot start {name}: {error}") from error
        assert self._process.stdout is not None
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)

    def wait_for(self, *sources: Channel | socket.socket) -> object:
        """Return the first readable source. Raise SetupError if the child exits first."""
        deadline = time.monotonic() + SECONDS_TO_START
        with selectors.PollSelector() as selector:
            for source in (*sources, self._output):
                selector.register(source, selectors.EVENT_READ)
            while events := selector.select(deadline - time.monotonic()):
                for key, _ in events:
                    if key.fileobj is not self._output:
                        return key.fileobj
                if not self._read_output():
                    raise self.failure()
        raise self._error(f"did not answer within {SECONDS_TO_START:g} s")

    def failure(self) -> SetupError:
        """Wait for a child that is exiting, and return an error with its status and output."""
        code = self._process.wait()
        self._read_output()
        return self._error(describe_exit(code))

    def close(self, seconds: float = SECONDS_TO_END) -> None:
        """Ask the child to exit, and kill it if it has not after `seconds`."""
        self.channel.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
        finally:
            if self._process.returncode is None:
                send_signal(-self._process.pid, signal.SIGKILL)
                self._process.kill()  # it may not have created its process group yet
                self._process.wait()
            self._output.close()

    def _read_output(self) -> bool:
        data = self._output.read()
        self._tail = (self._tail + (data or b""))[-_TAIL_BYTES:]
        return data != b""

    def _error(self, what: str) -> SetupError:
        output = self._tail.decode(errors="replace").strip()
        return SetupError(
            f"{self._name} {what}. `ampcheck doctor` may say why."
            + (f" Its last output:\n{output}" if output else "")
        )
