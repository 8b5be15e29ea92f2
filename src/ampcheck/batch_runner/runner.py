"""Runs tasks on ranks, many in each launch, and finds the task at which a launch ended."""

import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from ampcheck import codec
from ampcheck.launch import Job, Launcher, RankFailure, Unavailable
from ampcheck.patches import patching


class Task(Protocol):
    """One trial of an op, or one contract in one layout and precision."""

    @property
    def test(self) -> str:
        """The name of the op or the contract."""

    @property
    def ranks(self) -> int: ...

    @property
    def needs(self) -> tuple[str, ...]:
        """See `Job.needs`."""

    def to_payload(self) -> object: ...


_Task = TypeVar("_Task", bound=Task)


@dataclass(frozen=True)
class BatchPayload:
    journals: list[str]
    """Each rank's file of results, with an entry for each task. A crash loses no whole entry."""
    inboxes: list[str]
    """Each rank's pipe, through which the others say that they have written an entry."""
    patches: patching.Compiled
    tasks: list[object]


@dataclass(frozen=True)
class TaskResult:
    entries: list[object]
    """What each rank wrote, or None for a rank that did not finish the task."""
    failure: RankFailure | None = None
    """Why the launch ended at this task."""


@dataclass
class BatchResults(Generic[_Task]):
    finished: dict[_Task, TaskResult] = field(default_factory=dict)
    """In the order in which they ran."""
    unavailable: dict[_Task, str] = field(default_factory=dict)
    """The tasks that this machine cannot run, with the reason."""


@dataclass(frozen=True)
class BatchRunner:
    launcher: Launcher
    scratch: Path
    patches: Sequence[str] = ()

    def run(
        self,
        target: str,
        tasks: Sequence[_Task],
        logs: Path | None,
        stall_seconds: float | None,
        crash_limit: int = 1,
    ) -> BatchResults[_Task]:
        """Run the tasks. After a crash or a hang, a new launch continues with the next task.

        `target` names a function that calls `rank.run_tasks`. Once a test has ended `crash_limit`
        launches, its remaining tasks are left out of the results.
        """
        results: BatchResults[_Task] = BatchResults()
        crashes: Counter[str] = Counter()
        for _, group in itertools.groupby(sorted(tasks, key=self._hardware), self._hardware):
            waiting = list(group)
            while waiting:
                try:
                    finished = self._launch(target, waiting, logs, stall_seconds)
                except Unavailable as reason:
                    results.unavailable |= dict.fromkeys(waiting, str(reason))
                    break
                results.finished.update(zip(waiting, finished, strict=False))
                crashes[waiting[len(finished) - 1].test] += bool(finished[-1].failure)
                rest = waiting[len(finished) :]
                waiting = [task for task in rest if crashes[task.test] < crash_limit]
        return results

    def _hardware(self, task: Task) -> tuple[int, tuple[str, ...]]:
        """Tasks share a launch if this is equal. A GPU may meet some needs and not others."""
        return task.ranks, task.needs if self.launcher.gpus else ()

    def _launch(
        self, target: str, tasks: Sequence[Task], logs: Path | None, stall_seconds: float | None
    ) -> list[TaskResult]:
        """Return the tasks' results, up to and including the task at which the launch ended."""
        ranks, failure = tasks[0].ranks, None
        self.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            files = [f"{folder}/journal{rank}" for rank in range(ranks)]
            inboxes = [f"{folder}/inbox{rank}" for rank in range(ranks)]
            for file, inbox in zip(files, inboxes, strict=True):
                Path(file).touch()
                os.mkfifo(inbox)
            payloads = [task.to_payload() for task in tasks]
            payload = BatchPayload(files, inboxes, patching.compiled(self.patches), payloads)
            try:
                self.launcher.run(Job(target, payload, ranks, logs, tasks[0].needs, stall_seconds))
            except RankFailure as error:
                failure = error
            journals = [codec.decode_all(Path(file).read_bytes()) for file in files]
        results = [TaskResult(list(entries)) for entries in zip(*journals, strict=False)]
        if failure:
            last = min(len(results), len(tasks) - 1)
            entries = [written[last] if last < len(written) else None for written in journals]
            results[last:] = [TaskResult(entries, failure)]
        return results
