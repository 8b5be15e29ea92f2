"""The launcher that forks ranks from a server process, which has already imported Paddle."""

from collections.abc import Mapping, Sequence

from ampcheck import codec
from ampcheck.errors import AmpcheckError, SetupError
from ampcheck.launch import allocator, environment, failures, limits, locks
from ampcheck.launch.child import SECONDS_TO_END, Child
from ampcheck.launch.gpus import Gpu
from ampcheck.launch.job import Job
from ampcheck.launch.launcher import Launcher
from ampcheck.launch.messages import ErrorReport
from ampcheck.launch.processes import reserved_port
from ampcheck.launch.watch import Watch


class ForkLauncher(Launcher):
    kind = "fork"

    def __init__(self, gpus: Sequence[Gpu], preload: Sequence[str] = ()) -> None:
        super().__init__(gpus)
        self._preload = list(preload)
        self._server: _ServerProcess | None = None

    @property
    def idle_cores(self) -> int:
        return 0 if self.gpus else locks.idle_cores()

    def warm(self) -> None:
        super().warm()
        self._started_server(self._imports_once(is_script=False))

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()

    def _run(self, job: Job, payload: bytes) -> list[object]:
        imports_once = self._imports_once(job.is_script)
        paddle_bytes = limits.FORKED_RANK_BYTES if imports_once else limits.FRESH_RANK_BYTES
        with self._reserve(job, job.ranks, paddle_bytes) as common:
            try:
                outcome = self._fork_ranks(job, payload, self._ready_server(imports_once), common)
            except BaseException:
                self.close()  # the server kills its ranks as it exits
                raise
        if isinstance(outcome, AmpcheckError):
            raise outcome
        return outcome

    def _fork_ranks(
        self, job: Job, payload: bytes, server: "_ServerProcess", common: dict[str, str]
    ) -> list[object] | AmpcheckError:
        with reserved_port() as port, Watch(job) as watch:
            for rank in range(job.ranks):
                rank_and_size = (0, 1) if job.apart else (rank, job.ranks)
                rank_variables = common | environment.group_variables(*rank_and_size, port)
                spec = self._rank_spec(job, rank, server.environment, rank_variables)
                watch.start(server.channel, spec)
            return watch.finish(payload)

    def _imports_once(self, is_script: bool) -> bool:
        """Return whether the server can import Paddle for the ranks before it forks them."""
        # A CUDA build starts the driver on import, and the driver does not survive a fork. A
        # script may set flags before it imports Paddle.
        return self.device == "cpu" and not is_script

    def _started_server(self, imports_once: bool) -> "_ServerProcess":
        variables = environment.rank_environment(self.device, self.jitter)
        if self._server and not self._server.can_serve(imports_once, variables):
            self.close()
        if not self._server:
            self._server = _ServerProcess(variables, self._preload if imports_once else None)
        return self._server

    def _ready_server(self, imports_once: bool) -> "_ServerProcess":
        server = self._started_server(imports_once)
        try:
            server.wait_until_ready()
        except SetupError:
            if not server.has_been_ready:
                raise
            self.close()  # it has died since the last job, so start another
            return self._ready_server(imports_once)
        return server


class _ServerProcess:
    def __init__(self, variables: dict[str, str], preload: list[str] | None) -> None:
        """Start the server. If `preload` is None, each rank imports Paddle itself."""
        self.has_been_ready = False
        self._has_paddle = preload is not None
        self.environment = allocator.with_tcmalloc(variables) if self._has_paddle else variables
        self._child = Child(
            "the process that forks ranks", "ampcheck.launch.server", [], self.environment
        )
        self.channel = self._child.channel
        if self._has_paddle:
            self.channel.send("warm", preload)

    def can_serve(self, imports_once: bool, variables: Mapping[str, str]) -> bool:
        # Paddle reads its flags from the environment once, on import.
        changed = environment.changes(self.environment, variables)
        is_stale = self._has_paddle and any(name.startswith(b"FLAGS_") for name in changed)
        return self._has_paddle == imports_once and not is_stale

    def wait_until_ready(self) -> None:
        self.channel.send("ping")
        self._child.wait_for(self.channel)
        answer = self.channel.receive()
        if answer is None:
            raise self._child.failure()
        if answer[0] == "raised":
            error = codec.convert(answer[1], ErrorReport)
            raise failures.as_ampcheck_error(error) or SetupError(
                f"Paddle cannot be imported: {error['name']}: {error['message']}\n"
                "Fix that, or reinstall Paddle, until `python -c 'import paddle'` works."
            )
        self.has_been_ready = True

    def close(self) -> None:
        # A server that is still importing reads no messages and has no ranks, so kill it at once.
        self._child.close(SECONDS_TO_END if self.has_been_ready else 0)
