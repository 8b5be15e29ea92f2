"""The launcher that forks ranks from one warm process, which has imported Paddle and no more."""

import socket
from collections.abc import Sequence
from typing import Any

from ampcheck.errors import AmpcheckError, SetupError
from ampcheck.launch import blame, environment
from ampcheck.launch.channel import Channel
from ampcheck.launch.child import Child
from ampcheck.launch.job import Job
from ampcheck.launch.launcher import Launcher
from ampcheck.launch.processes import python_command, reserved_port
from ampcheck.launch.watch import Watch

_SECONDS_TO_CLOSE = 30.0


class ForkLauncher(Launcher):
    kind = "fork"

    def __init__(self, device: str, preload: Sequence[str] = ()) -> None:
        super().__init__(device)
        self._preload = list(preload)
        self._server: _ServerProcess | None = None

    def warm(self) -> None:
        self._started_server()

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()

    def _run(self, job: Job, payload: bytes) -> list[Any] | AmpcheckError:
        try:
            server = self._ready_server()
            common = environment.rank_environment(self.device)
            with reserved_port() as port, Watch(job) as watch:
                for rank in range(job.ranks):
                    wanted = common | environment.place_in_group(rank, job.ranks, port)
                    watch.start(
                        rank, server.channel, self._order(job, server.child.environment, wanted)
                    )
                return watch.finish(payload)
        except BaseException:
            self.close()  # the surest end of a job cut short: the server kills its ranks
            raise

    def _started_server(self) -> "_ServerProcess":
        self._server = self._server or _ServerProcess(self.device, self._preload)
        return self._server

    def _ready_server(self) -> "_ServerProcess":
        server = self._started_server()
        try:
            server.wait_until_ready()
        except SetupError:
            if not server.has_been_ready:
                raise
            self.close()  # it has died since the last job
            return self._ready_server()
        return server


class _ServerProcess:
    def __init__(self, device: str, preload: list[str]) -> None:
        self.has_been_ready = False
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        with theirs:
            self.child = Child(
                "the process that imports Paddle",
                python_command("ampcheck.launch.server", str(theirs.fileno())),
                environment.rank_environment(device),
                [theirs.fileno()],
            )
        # A CUDA build starts the driver on import, and the driver does not survive a fork.
        if device == "cpu":
            self.channel.send("warm", {"preload": preload})

    def wait_until_ready(self) -> None:
        self.channel.send("ping")
        self.child.wait_until_readable(self.channel)
        answer = self.channel.receive()
        if answer is None:
            raise self.child.failure()
        word, error = answer
        if word == "raised":
            raise blame.error_for_caller(error) or SetupError(
                f"Paddle cannot be imported: {error['name']}: {error['message']}\n"
                "Reinstall it, and check with `ampcheck doctor`."
            )
        self.has_been_ready = True

    def close(self) -> None:
        self.channel.close()
        # One that is still importing has no ranks to end, and is not listening.
        self.child.end(_SECONDS_TO_CLOSE if self.has_been_ready else 0)
