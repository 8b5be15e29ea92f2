"""The launcher's handle on one rank: its channel, output, result and exit status."""

import os
import socket
from pathlib import Path

from ampcheck.files import explaining_write_errors
from ampcheck.launch.channel import Channel
from ampcheck.launch.job import Job
from ampcheck.launch.messages import ErrorReport, RankSpec
from ampcheck.launch.processes import send_signal

_TAIL_BYTES = 1 << 18  # Paddle writes up to 100 long C++ frames after the Python stack


class RankHandle:
    def __init__(self, job: Job, server: Channel, spec: RankSpec) -> None:
        """Ask `server` to start the rank."""
        self.number = number = spec["rank"]
        self.server = server
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.has_returned = False
        self.result: object = None
        self.error: ErrorReport | None = None
        self.tail = b""
        self.on_output = job.on_output
        self._log_path = Path(job.log_dir, f"rank{number}.log") if job.log_dir else Path(os.devnull)
        with explaining_write_errors(self._log_path):
            self._log_path.parent.mkdir(parents=True, exist_ok=True)
            self._log = self._log_path.open("wb", buffering=0)
        # The launcher writes the logs, so that a full disk gives one clear error instead of a
        # different one in each rank.
        self.output, rank_output = os.pipe()
        os.set_blocking(self.output, False)
        launcher_end, rank_end = socket.socketpair()
        self.channel = Channel(launcher_end)
        with rank_end:
            server.send("start", spec, [rank_end.fileno(), rank_output])
        os.close(rank_output)

    @property
    def has_reported(self) -> bool:
        return self.has_returned or self.error is not None

    @property
    def last_output(self) -> str:
        return self.tail.decode(errors="replace")

    def signal(self, number: int) -> None:
        if self.pid is not None and self.exit_code is None:
            send_signal(self.pid, number)

    def read_output(self) -> bool:
        """Log and forward the rank's new output. Return False once its pipe has closed."""
        try:
            data = os.read(self.output, 1 << 20)  # more than a pipe holds
        except BlockingIOError:
            return True
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        with explaining_write_errors(self._log_path):
            rest = data
            while rest:
                rest = rest[self._log.write(rest) :]
        if data and self.on_output:
            self.on_output(self.number, data)
        return bool(data)

    def close(self) -> None:
        self.channel.close()
        os.close(self.output)
        self._log.close()
