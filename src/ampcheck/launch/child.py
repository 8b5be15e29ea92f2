"""A process that a launcher starts to get its ranks, and whose output explains its failures."""

import os
import selectors
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence

from ampcheck.errors import SetupError
from ampcheck.launch.channel import Channel
from ampcheck.launch.processes import describe_exit

# Enough to compile cpu_half and import Paddle on a machine that is busy with much else.
SECONDS_TO_START = 900.0
_TAIL_BYTES = 4000


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        files: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.environment = environment
        self._tail = b""
        try:
            self.process = subprocess.Popen(
                command,
                env=environment,
                pass_fds=files,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise SetupError(f"cannot start {name}: {error}") from error
        assert self.process.stdout is not None
        self.output = self.process.stdout.fileno()
        os.set_blocking(self.output, False)

    def read_output(self) -> bool:
        """False once it can write no more."""
        try:
            data = os.read(self.output, 1 << 20)
        except BlockingIOError:
            return True
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        return bool(data)

    def wait_until_readable(self, source: Channel | socket.socket) -> None:
        """Raises SetupError if the child ends first."""
        deadline = time.monotonic() + SECONDS_TO_START
        with selectors.PollSelector() as selector:
            selector.register(source, selectors.EVENT_READ)
            selector.register(self.output, selectors.EVENT_READ)
            while events := selector.select(deadline - time.monotonic()):
                if any(key.fileobj is source for key, _ in events):
                    return
                if not self.read_output():
                    raise self.failure()
        raise self._error(f"did not answer within {SECONDS_TO_START:g} s")

    def failure(self) -> SetupError:
        """Why a child that is known to be ending has failed."""
        code = self.process.wait()
        self.read_output()
        return self._error(describe_exit(code))

    def end(self, patience: float) -> None:
        """Let it finish for `patience` seconds, then kill it."""
        try:
            self.process.communicate(timeout=patience)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.process.kill()
            self.process.wait()
            assert self.process.stdout is not None
            self.process.stdout.close()

    def _error(self, what: str) -> SetupError:
        output = self._tail.decode(errors="replace").strip()
        return SetupError(
            f"{self.name} {what}. `ampcheck doctor` may say why."
            + (f" Its last output:\n{output}" if output else "")
        )
