"""Opens a launcher and a results folder for a series of cases, and closes them."""

import contextlib
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ampcheck.launch import Nodes, open_launcher, paddle_build
from ampcheck.recipe import TRAINING_MODULES
from ampcheck.report import results
from ampcheck.settings import Settings
from ampcheck.verdict import Verdict

if TYPE_CHECKING:
    from ampcheck.runner import Runner

_SECONDS_BETWEEN_PROGRESS = 2.0


def notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def open_runner(settings: Settings, folder: Path, nodes: Nodes | None = None) -> Iterator["Runner"]:
    """Several processes may share `folder`. Its owner calls `drop_scratch` when all are done."""
    shown = time.monotonic()

    def show_progress(note: str) -> None:
        nonlocal shown
        if time.monotonic() - shown > _SECONDS_BETWEEN_PROGRESS:
            shown = time.monotonic()
            notify(note)

    with open_launcher(settings.device, settings.launcher, TRAINING_MODULES, nodes) as launcher:
        launcher.warm()
        # NumPy and the checks load here while Paddle loads there, and never for collection.
        from ampcheck.runner import Runner
        from ampcheck.runs import Runs

        runs = Runs(launcher, folder / "scratch", settings.stall_seconds, show_progress, notify)
        yield Runner(runs, settings, folder / "logs")


def drop_scratch(folder: Path) -> None:
    shutil.rmtree(folder / "scratch", ignore_errors=True)


def store_run(
    folder: Path, settings: Settings, verdicts: list[Verdict], started: float, **facts: str
) -> results.Run:
    """`started` is a time.time(), and `facts` are further fields of the Run."""
    run = results.Run(
        run_id=folder.name,
        started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started)),
        commit=results.current_commit(),
        paddle_version=paddle_build().version,
        seed=settings.seed,
        seconds=time.time() - started,
        cases=verdicts,
        **facts,
    )
    results.write_results(run, folder)
    results.mark_latest(folder)
    return run
