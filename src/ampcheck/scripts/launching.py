"""Starts one run of a script, and returns its trainings."""

import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from ampcheck import codec
from ampcheck.launch import Job, Launcher, RankFailure
from ampcheck.launch.messages import ScriptPayload
from ampcheck.scripts.imports import PaddleFlags
from ampcheck.scripts.observed import Observed, Record, trainings_in
from ampcheck.scripts.orders import OWN_CRASH, ScriptOrders


@dataclass(frozen=True)
class ScriptLauncher:
    launcher: Launcher
    job: Job
    """The script as `ampcheck launch` would run it."""
    logs: Path
    """Each run gets a folder of its own name in here."""
    notify: Callable[[str], None]
    paddle: PaddleFlags = field(default_factory=PaddleFlags)

    @property
    def payload(self) -> ScriptPayload:
        return cast(ScriptPayload, self.job.payload)

    def run(self, name: str, purpose: str, orders: ScriptOrders) -> dict[int, Observed] | None:
        """Return None if the ranks took different steps. Raises RankFailure if none are left."""
        logs = self.logs / name
        self.notify(f"{purpose}; its output goes to {logs}")
        for rank in range(self.job.ranks):
            _move_aside(logs / f"rank{rank}.log")
        half_of_free_disk = shutil.disk_usage(orders.scratch).free // 2
        orders = replace(orders, disk_bytes=half_of_free_disk // self.job.ranks)
        files = [last_records_file(orders, rank) for rank in range(self.job.ranks)]
        try:
            return _trainings(self._launch(name, orders))
        except RankFailure as failure:
            if not all(file.exists() for file in files):
                raise
            trainings = _trainings([codec.decode(file.read_bytes()) for file in files])
            if not trainings:
                raise
            for observed in trainings.values():
                observed.failure = failure
            return trainings
        finally:
            for file in files:
                file.unlink(missing_ok=True)

    def _launch(self, name: str, orders: ScriptOrders) -> list[object]:
        """Start again if the script asks for a Paddle with other flags."""
        script, *words = self.payload["argv"]
        argv = [script, *(word.replace(b"{run}", name.encode()) for word in words)]
        while True:
            orders = replace(orders, paddle_flags=self.paddle.flags)
            job = replace(
                self.job,
                target="ampcheck.scripts.on_rank:run",
                payload={**self.payload, "argv": argv, "orders": orders},
                log_dir=self.logs / name,
                writes_only=[orders.scratch],
                paddle_flags=orders.paddle_flags,
            )
            try:
                return _all_reported(self.launcher.run(job))
            except RankFailure:
                if not self.paddle.take_request(orders.scratch):
                    raise


def _all_reported(by_rank: list[object]) -> list[object]:
    if silent := [rank for rank, records in enumerate(by_rank) if records is None]:
        summary = "the script exited before its steps were saved. Use sys.exit, not os._exit"
        raise RankFailure("died", silent, summary)
    return by_rank


def _trainings(by_rank: list[object]) -> dict[int, Observed] | None:
    return trainings_in(cast(list[list[Record]], by_rank))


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
