"""The base class of launchers: validation, resource reservation, and the spec of each rank."""

import abc
import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from ampcheck.errors import UsageError
from ampcheck.launch import contain, environment, limits, locks
from ampcheck.launch.channel import encode_message
from ampcheck.launch.gpus import Gpu, usable_gpus
from ampcheck.launch.job import Job
from ampcheck.launch.messages import RankSpec


class Launcher(abc.ABC):
    """Runs one job at a time: on `gpus`, or on CPU ranks if there are none."""

    kind: ClassVar[str]
    jitter = 0
    """Makes CPU ranks differ as another device may. See `cpu_half`."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._is_warm = False
        self.gpus = tuple(gpus)
        self.device = "gpu" if gpus else "cpu"

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, job: Job) -> list[object]:
        """Run the job and return the target's results by rank. No rank outlives this call."""
        if job.apart and job.ranks > 1 + self.idle_cores:
            raise UsageError(f"there are too few idle cores for {job.ranks} separate ranks.")
        payload = encode_message("payload", job.payload)
        if job.writes_only is None:
            return self._run(job, payload)
        with contain.contained(job.ranks, job.writes_only) as address:
            return self._run(job, encode_message("contain", address) + payload)

    @property
    def idle_cores(self) -> int:
        """How many more ranks can run beside a one-rank job without slowing it."""
        return 0

    def warm(self) -> None:
        """Prepare for many jobs: start the processes that they need in the background."""
        self._is_warm = True

    def close(self) -> None:  # noqa: B027
        """End the processes kept between jobs. Another job starts them again."""

    @abc.abstractmethod
    def _run(self, job: Job, payload: bytes) -> list[object]: ...

    @contextlib.contextmanager
    def _reserve(
        self, job: Job, ranks: int, bytes_per_rank: int, share_cores: bool = True
    ) -> Iterator[dict[str, str]]:
        """Reserve GPUs or cores for `ranks` ranks, and yield the ranks' environment."""

        def report_waiting() -> None:
            if job.on_progress:
                job.on_progress("waiting for GPUs that another job is using")

        variables = environment.rank_environment(self.device, self.jitter)
        if not job.is_script:  # with jitter, CPU ranks obey these too
            variables |= environment.REPEATABLE_ON_GPU
        with contextlib.ExitStack() as stack:
            if self.gpus:
                labels = {gpu.uuid: gpu.label for gpu in usable_gpus(self.gpus, ranks, job.needs)}
                reserved = stack.enter_context(locks.borrow(list(labels), ranks, report_waiting))
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(labels[uuid] for uuid in reserved)
            elif share_cores:
                stack.enter_context(locks.borrow_cores(ranks))
            limits.check_memory(ranks, bytes_per_rank)
            yield variables

    def _rank_spec(
        self,
        job: Job,
        rank: int,
        inherited: Mapping[str, str],
        wanted: Mapping[str, str],
        loopback_only: bool = True,
    ) -> RankSpec:
        """Return the spec of a rank whose parent process has the environment `inherited`."""
        if loopback_only:
            wanted = {**wanted, "GLOO_SOCKET_IFNAME": "lo"}
        return {
            "rank": rank,
            "target": os.fsencode(job.target),
            "ranks": 1 if job.apart else job.ranks,
            "is_script": job.is_script,
            "device": self.device,
            "loopback_only": loopback_only,
            "environment": environment.changes(inherited, wanted),
            "path": [os.fsencode(entry) for entry in sys.path],
            "cwd": os.getcwdb(),
        }
