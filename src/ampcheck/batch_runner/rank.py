"""The ranks' side of a launch: run each task, and write its result to the journal."""

import os
from collections.abc import Callable
from typing import TypeVar

import paddle.distributed as dist

from ampcheck import codec
from ampcheck.batch_runner.runner import BatchPayload
from ampcheck.launch import heartbeat
from ampcheck.launch.stalls import waiting_for_ranks
from ampcheck.patches import patching

_T = TypeVar("_T")


def run_tasks(payload: object, task_type: type[_T], run_task: Callable[[_T], object]) -> None:
    """Call `run_task` with each task's `to_payload()`, which must have the type `task_type`."""
    batch = codec.convert(payload, BatchPayload)
    patching.install(batch.patches)
    inboxes = [os.open(path, os.O_RDWR) for path in batch.inboxes]
    own_inbox = inboxes.pop(dist.get_rank())
    with open(batch.journals[dist.get_rank()], "wb") as journal:
        for task in batch.tasks:
            journal.write(codec.encode(run_task(codec.convert(task, task_type))))
            journal.flush()
            _barrier(own_inbox, inboxes)
            heartbeat()


def _barrier(own_inbox: int, other_inboxes: list[int]) -> None:
    """Wait until every rank has called this.

    Without it, a rank that left a task early would pair the next task's collectives with its peers'
    current ones. It uses pipes, because Paddle's own connections may be what is stuck.
    """
    for inbox in other_inboxes:
        os.write(inbox, b".")
    with waiting_for_ranks():
        for _ in other_inboxes:
            os.read(own_inbox, 1)
