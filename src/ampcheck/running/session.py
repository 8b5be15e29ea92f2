"""Opens a launcher and a results folder for a series of cases, and closes them."""

import contextlib
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.cases.recipe import TRAINING_MODULES
from ampcheck.checks.verdict import Verdict, identity
from ampcheck.known_bugs import check_ids
from ampcheck.launch import Nodes, open_launcher
from ampcheck.settings import Settings
from ampcheck.text import notify

if TYPE_CHECKING:
    from ampcheck.running.runner import Runner

_SECONDS_BETWEEN_PROGRESS = 2.0


class DiagnosisInterrupted(KeyboardInterrupt):
    """Ctrl-C came after a case had been judged. The caller must still store the verdict."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


@contextlib.contextmanager
def open_runner(
    settings: Settings, folder: Path, nodes: Nodes | None = None, preload: Sequence[str] = ()
) -> Iterator["Runner"]:
    """Several processes may share `folder`. Its owner calls `drop_scratch` when all are done."""
    check_ids(settings.fixed_bugs)
    shown = time.monotonic()

    def show_progress(note: str) -> None:
        nonlocal shown
        if time.monotonic() - shown > _SECONDS_BETWEEN_PROGRESS:
            shown = time.monotonic()
            notify(note)

    modules = (*TRAINING_MODULES, *preload)
    device, kind = settings.device, settings.launcher
    with open_launcher(device, kind, modules, nodes, settings.jitter) as launcher:
        launcher.warm()
        # Imported late, so that NumPy loads while the ranks' parent is importing Paddle.
        from ampcheck.running.runner import Runner
        from ampcheck.running.runs import Runs

        runs = Runs(launcher, folder / "scratch", settings.stall_seconds, show_progress, notify)
        yield Runner(runs, settings, folder / "logs")


def blank_case_verdict(
    case: Case, model: ModelRef, settings: Settings, patches: Sequence[str]
) -> Verdict:
    """Return a case's Verdict, with the fields that are known before it trains."""
    source = "" if model == MODELS.get(model.name) else model.source
    command = settings.command(
        case.name, patches, source=source, reads_text="text" in model.supports
    )
    return Verdict(verdict="skip", command=command, **identity(case))


def drop_scratch(folder: Path) -> None:
    shutil.rmtree(folder / "scratch", ignore_errors=True)
