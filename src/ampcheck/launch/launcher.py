"""What every launcher does around a job, however it starts the ranks."""

import abc
import os
import sys
from collections.abc import Mapping
from typing import Any, ClassVar

from ampcheck.errors import AmpcheckError
from ampcheck.launch import environment, limits
from ampcheck.launch.channel import frame
from ampcheck.launch.job import Job


class Launcher(abc.ABC):
    """Runs one job at a time."""

    kind: ClassVar[str]

    def __init__(self, device: str) -> None:
        self.device = device

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, job: Job) -> list[Any]:
        """The target's results, by rank. When this returns or raises, every rank has ended."""
        limits.check_job(job)
        payload = frame("payload", job.payload)
        limits.check_memory(job.ranks, limits.FORKED_RANK_BYTES + job.bytes_per_rank)
        outcome = self._run(job, payload)
        if isinstance(outcome, AmpcheckError):
            raise outcome
        return outcome

    def warm(self) -> None:  # noqa: B027
        """Begin in the background whatever the first job would otherwise wait for."""

    def close(self) -> None:  # noqa: B027
        """End the processes kept between jobs. Another job starts them again."""

    @abc.abstractmethod
    def _run(self, job: Job, payload: bytes) -> list[Any] | AmpcheckError: ...

    def _order(
        self, job: Job, inherited: Mapping[str, str], wanted: Mapping[str, str]
    ) -> dict[str, Any]:
        return {
            "target": job.target,
            "form_group": job.form_group and job.ranks > 1,
            "device": self.device,
            "loopback_only": True,
            "environment": environment.changes(inherited, wanted),
            "path": [os.fsencode(entry) for entry in sys.path],
            "cwd": os.getcwdb(),
        }
