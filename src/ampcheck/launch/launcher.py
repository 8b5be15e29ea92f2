"""What every launcher does around a job, however it starts the ranks."""

import abc
import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ampcheck.errors import UsageError
from ampcheck.launch import contain, environment, lending, limits
from ampcheck.launch.channel import frame
from ampcheck.launch.gpus import Gpu, fit_for
from ampcheck.launch.job import Job


class Launcher(abc.ABC):
    """Runs one job at a time: on `gpus`, or on CPU ranks if there are none."""

    kind: ClassVar[str]

    def __init__(self, gpus: Sequence[Gpu], preload: Sequence[str] = ()) -> None:
        self._preload = list(preload)
        self._expects_many_jobs = False
        self._last_lent: dict[int, list[str]] = {}  # by the number of ranks
        self.gpus = tuple(gpus)
        self.device = "gpu" if gpus else "cpu"

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, job: Job) -> list[Any]:
        """The target's results, by rank. When this returns or raises, every rank has ended."""
        limits.check_job(job)
        if job.apart and job.ranks > 1 + self.idle_cores:
            raise UsageError(f"there are no idle cores for {job.ranks} ranks apart. Use fewer.")
        payload = frame("payload", job.payload)
        if job.writes_only is None:
            return self._run(job, payload)
        with contain.contained(job.ranks, job.writes_only) as address:
            return self._run(job, frame("contain", address) + payload)

    @property
    def idle_cores(self) -> int:
        """How many ranks could work beside a job of one rank, for next to nothing."""
        return 0

    def warm(self) -> None:
        """Expect many jobs, and begin in the background whatever they would otherwise wait for."""
        self._expects_many_jobs = True

    def close(self) -> None:  # noqa: B027
        """End the processes kept between jobs. Another job starts them again."""

    @abc.abstractmethod
    def _run(self, job: Job, payload: bytes) -> list[Any]: ...

    @contextlib.contextmanager
    def _room_for(
        self, job: Job, ranks: int, paddle_bytes: int, share_cores: bool = True
    ) -> Iterator[dict[str, str]]:
        """Hold this machine's GPUs or cores for `ranks` ranks, and yield their environment."""

        def say_waiting() -> None:
            if job.on_progress:
                job.on_progress("waiting for GPUs that another job is using")

        variables = environment.rank_environment(self.device)
        with contextlib.ExitStack() as stack:
            if self.gpus:
                dtype = "bf16" if job.needs_bf16 else "fp16" if job.needs_fp16 else "fp32"
                labels = {gpu.uuid: gpu.label for gpu in fit_for(self.gpus, ranks, dtype)}
                # Ranks that were started ahead serve only the cards that they were shown.
                names = [name for name in self._last_lent.get(ranks, ()) if name in labels]
                names = list(dict.fromkeys([*names, *labels]))
                lent = stack.enter_context(lending.borrow(names, ranks, say_waiting))
                self._last_lent[ranks] = lent if self._expects_many_jobs else []
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(labels[uuid] for uuid in lent)
                variables |= {} if job.is_script else environment.REPEATABLE_ON_GPU
            elif share_cores:
                stack.enter_context(lending.borrow_cores(ranks))
            limits.check_memory(ranks, paddle_bytes + job.bytes_per_rank)
            yield variables

    def _order(
        self,
        job: Job,
        inherited: Mapping[str, str],
        wanted: Mapping[str, str],
        loopback_only: bool = True,
        may_start_ahead: bool = False,
    ) -> dict[str, Any]:
        """What a rank must know, whose parent has the environment `inherited`."""
        if loopback_only:
            wanted = {**wanted, "GLOO_SOCKET_IFNAME": "lo"}
        starts_ahead = may_start_ahead and self._expects_many_jobs and not job.is_script
        return {
            "ahead": limits.jobs_ahead(job.ranks) if starts_ahead else 0,
            "shares": job.shares if job.ranks == 1 else None,
            "preload": self._preload,
            "target": os.fsencode(job.target),
            "ranks": 1 if job.apart else job.ranks,
            "is_script": job.is_script,
            "device": self.device,
            "loopback_only": loopback_only,
            "environment": environment.changes(inherited, wanted),
            "path": [os.fsencode(entry) for entry in sys.path],
            "cwd": os.getcwdb(),
        }
