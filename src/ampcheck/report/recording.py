"""Stores a run while it is in progress. It counts as unfinished until `finish` is called."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ampcheck.checks.verdict import Verdict
from ampcheck.errors import AmpcheckError, SetupError
from ampcheck.launch import paddle_build
from ampcheck.report import digest, results
from ampcheck.running.session import drop_scratch
from ampcheck.settings import Settings

INTERRUPTED = "it was interrupted"
NOT_REACHED = "the run ended early"
_STILL_GOING = "it was killed, or is still going"
_SECONDS_BETWEEN_WRITES = 3.0
_SHARE_SPENT_WRITING = 0.005


class Recording:
    """Writes one run to its folder. `facts` are fields of the Run; more may be set on `run`."""

    def __init__(
        self, settings: Settings, run_id: str, started: float, **facts: str | list[str]
    ) -> None:
        self._started, self._next_write = started, 0.0
        self.folder = settings.results.absolute() / "runs" / run_id
        self._latest = settings.results.absolute() / "latest"
        self._previous_latest: Path | None = None
        self.run = results.Run(
            run_id=self.folder.name,
            started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
            commit=results.current_commit(),
            seed=settings.seed,
            jitter=settings.jitter,
            unfinished=_STILL_GOING,
            cases=[],
        )
        vars(self.run).update(facts)
        with contextlib.suppress(SetupError):  # reported when the ranks start
            build = paddle_build()
            self.run.paddle_version, self.run.paddle_commit = build.version, build.commit

    def begin(self) -> None:
        """Store the run and point `latest` at it. Calling it again does nothing."""
        if not os.path.isfile(self.folder / results.RESULTS_FILE):
            results.refuse_foreign_latest(self._latest.parent)
            self._write()
            results.mark_latest(self.folder)

    def hold_latest(self) -> None:
        """Replace an older `latest` until it is known whether this run has amp tests."""
        if self._latest.is_symlink():
            self._previous_latest = self._latest.parent / self._latest.readlink()
            self.begin()

    def restore_latest(self) -> None:
        """Undo `hold_latest`, unless another run has started since."""
        if previous := self._previous_latest:
            self._previous_latest = None
            if self._latest.resolve() == self.folder.resolve():
                results.mark_latest(previous)
            shutil.rmtree(self.folder, ignore_errors=True)

    def expect(self, blanks: Iterable[Verdict]) -> None:
        """List cases as not reached, until a verdict with the same name is added."""
        self.run.cases += [replace(blank, verdict="skip", notes=[NOT_REACHED]) for blank in blanks]

    def add(self, verdict: Verdict) -> None:
        by_name = {case.case: case for case in (*self.run.cases, verdict)}
        self.run.cases = list(by_name.values())
        self.save(is_urgent=bool(digest.problems([verdict])))

    def save(self, *, is_urgent: bool) -> None:
        """Write the run if it is urgent or due. Writing after every quick verdict is too slow."""
        if is_urgent or time.time() > self._next_write:
            self._write()

    def finish(self, unfinished: str = "") -> None:
        drop_scratch(self.folder)
        self.run.unfinished = unfinished
        self.begin()
        self._write()

    def _write(self) -> None:
        now, before = time.time(), time.process_time()
        self.run.seconds = now - self._started
        results.write_results(self.run, self.folder)
        spent = time.process_time() - before
        self._next_write = now + max(_SECONDS_BETWEEN_WRITES, spent / _SHARE_SPENT_WRITING)


@contextlib.contextmanager
def record_run(settings: Settings, **facts: str | list[str]) -> Iterator[Recording]:
    """Record a run, which counts as finished only if the block raises no exception."""
    recording = Recording(settings, results.new_run_id(), time.time(), **facts)
    recording.begin()
    try:
        yield recording
    except BaseException as error:
        reason = INTERRUPTED if isinstance(error, KeyboardInterrupt) else f"it stopped: {error}"
        with contextlib.suppress(AmpcheckError):  # the first error is the one to show
            recording.finish(reason)
        raise
    recording.finish()
