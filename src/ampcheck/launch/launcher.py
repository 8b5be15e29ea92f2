"""What every launcher does around a job, however it starts the ranks."""

import abc
import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ampcheck.launch import environment, lending, limits
from ampcheck.launch.channel import frame
from ampcheck.launch.gpus import Gpu, fit_for
from ampcheck.launch.job import Job


class Launcher(abc.ABC):
    """Runs one job at a time: on `gpus`, or on CPU ranks if there are none."""

    kind: ClassVar[str]

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.gpus = tuple(gpus)
        self.device = "gpu" if gpus else "cpu"

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, job: Job) -> list[Any]:
        """The target's results, by rank. When this returns or raises, every rank has ended."""
        limits.check_job(job)
        return self._run(job, frame("payload", job.payload))

    def warm(self) -> None:  # noqa: B027
        """Begin in the background whatever the first job would otherwise wait for."""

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
                lent = stack.enter_context(lending.borrow(list(labels), ranks, say_waiting))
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
    ) -> dict[str, Any]:
        """What a rank must know, whose parent has the environment `inherited`."""
        if loopback_only:
            wanted = {**wanted, "GLOO_SOCKET_IFNAME": "lo"}
        return {
            "target": os.fsencode(job.target),
            "ranks": job.ranks,
            "is_script": job.is_script,
            "device": self.device,
            "loopback_only": loopback_only,
            "environment": environment.changes(inherited, wanted),
            "path": [os.fsencode(entry) for entry in sys.path],
            "cwd": os.getcwdb(),
        }
