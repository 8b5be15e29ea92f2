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
        self._started_server(None)

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()

    def _run(self, job: Job, payload: bytes) -> list[object]:
        imports_once = self._imports_once(job)
        paddle_bytes = limits.FORKED_RANK_BYTES if imports_once else limits.FRESH_RANK_BYTES
        with self._reserve(job, job.ranks, paddle_bytes) as common:
            try:
                outcome = self._fork_ranks(job, payload, self._ready_server(job), common)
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

    def _imports_once(self, job: Job | None) -> bool:
        """Return whether the server can import Paddle for the ranks before it forks them."""
        # A CUDA build starts the driver on import, and the driver does not survive a fork. A
        # script may set flags before it imports Paddle.
        return self.device == "cpu" and not (job and job.is_script and job.paddle_flags is None)

    def _started_server(self, job: Job | None) -> "_ServerProcess":
        imports_once, preload = self._imports_once(job), self._preload
        variables = environment.rank_environment(self.device, self.jitter)
        if job and job.paddle_flags and imports_once:
            variables, preload = {**variables, **job.paddle_flags}, [job.target.partition(":")[0]]
        if self._server and not self._server.can_serve(imports_once, variables):
            self.close()
        if not self._server:
            self._server = _ServerProcess(variables, preload if imports_once else None)
        return self._server

    def _ready_server(self, job: Job) -> "_ServerProcess":
        server = self._started_server(job)
        try:
            server.wait_until_ready()
        except SetupError:
            if not server.has_been_ready:
                raise
            self.close()  # it has died since the last job, so start another
            return self._ready_server(job)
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
        has_other_flags = any(name.startswith((b"FLAGS_", b"GLOG_")) for name in changed)
        return self._has_paddle == imports_once and not (self._has_paddle and has_other_flags)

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
