"""The ranks' side of a launch: run each task, and write its result to the journal."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import paddle.distributed as dist

from ampcheck import codec
from ampcheck.batch_runner import journal
from ampcheck.batch_runner.runner import BatchPayload
from ampcheck.launch import heartbeat
from ampcheck.launch.stalls import waiting_for_ranks
from ampcheck.patches import patching

_T = TypeVar("_T")


def run_tasks(payload: object, task_type: type[_T], run_task: Callable[[_T], object]) -> None:
    """Call `run_task` with each task's `to_payload()`, which must have the type `task_type`."""
    batch = codec.convert(payload, BatchPayload)
    patching.install(batch.patches)
    folder, rank = Path(batch.folder), dist.get_rank()
    wait_for_peers = _barrier(folder, rank, dist.get_world_size())
    with journal.file_of(folder, rank).open("wb") as file:
        for task in batch.tasks:
            file.write(codec.encode(run_task(codec.convert(task, task_type))))
            file.flush()
            wait_for_peers()
            heartbeat()


def _barrier(folder: Path, rank: int, ranks: int) -> Callable[[], None]:
    """Return a function that waits until every rank has called it.

    Without it, a rank that left a task early would pair the next task's collectives with its peers'
    current ones. It uses pipes, because Paddle's own connections may be what is stuck.
    """
    inboxes = [os.open(journal.inbox_of(folder, peer), os.O_RDWR) for peer in range(ranks)]
    own = inboxes.pop(rank)

    def wait() -> None:
        for inbox in inboxes:
            os.write(inbox, b".")
        with waiting_for_ranks():
            for _ in inboxes:
                os.read(own, 1)

    return wait
