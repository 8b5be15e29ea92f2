"""Starts one run of a script, and returns its trainings."""

import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck import codec
from ampcheck.launch import Job, Launcher, RankFailure
from ampcheck.scripts.observed import Observed, trainings_in
from ampcheck.scripts.orders import OWN_CRASH, ScriptOrders


@dataclass(frozen=True)
class ScriptLauncher:
    launcher: Launcher
    job: Job
    """The script as `ampcheck launch` would run it."""
    logs: Path
    """Each run gets a folder of its own name in here."""
    notify: Callable[[str], None]

    def run(self, name: str, purpose: str, orders: ScriptOrders) -> dict[int, Observed] | None:
        """Return None if the ranks took different steps. Raises RankFailure if none are left."""
        logs = self.logs / name
        self.notify(f"{purpose}; its output goes to {logs}")
        for rank in range(self.job.ranks):
            _move_aside(logs / f"rank{rank}.log")
        script, *words = self.job.payload["argv"]
        argv = [script, *(word.replace(b"{run}", name.encode()) for word in words)]
        half_of_free_disk = shutil.disk_usage(orders.scratch).free // 2
        orders = replace(orders, disk_bytes=half_of_free_disk // self.job.ranks)
        job = replace(
            self.job,
            target="ampcheck.scripts.on_rank:run",
            payload={**self.job.payload, "argv": argv, "orders": orders},
            log_dir=logs,
            writes_only=[orders.scratch],
        )
        files = [last_records_file(orders, rank) for rank in range(job.ranks)]
        try:
            return trainings_in(self.launcher.run(job))
        except RankFailure as failure:
            if not all(file.exists() for file in files):
                raise
            trainings = trainings_in([codec.decode(file.read_bytes()) for file in files])
            if not trainings:
                raise
            for observed in trainings.values():
                observed.failure = failure
            return trainings
        finally:
            for file in files:
                file.unlink(missing_ok=True)


def last_records_file(orders: ScriptOrders, rank: int) -> Path:
    """Return where a rank saves its records when the script exits or raises in its first run."""
    return Path(orders.scratch, f"last-records-rank{rank}")


def is_own_crash(failure: RankFailure) -> bool:
    return failure.facts.get("exception") == OWN_CRASH


def _move_aside(file: Path) -> None:
    """Keep an existing file as NAME.1, NAME.2 and so on, since `--log-dir` is a user's folder."""
    if file.is_file():
        names = (file.with_name(f"{file.name}.{number}") for number in itertools.count(1))
        file.rename(next(name for name in names if not name.exists()))
