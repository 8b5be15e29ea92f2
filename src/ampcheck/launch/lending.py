"""Lend GPUs and cores to one process at a time, across the whole machine.

A lock is a name in Linux's abstract socket namespace. Unlike a lock file it is seen by every user
and checkout, needs no writable folder, leaves nothing behind however its holder dies, and wakes
those who wait for it the moment it is free.
"""

import contextlib
import errno
import hashlib
import os
import select
import socket
from collections.abc import Callable, Iterator, Sequence

# Ranks spend about half their time waiting for one another.
RANKS_PER_CORE = 2
_XDIST_RUN = "PYTEST_XDIST_TESTRUNUID"
_MILLISECONDS_BETWEEN_TRIES = 1000  # only where the holder's queue of waiters is full


@contextlib.contextmanager
def borrow(
    names: Sequence[str], count: int, on_wait: Callable[[], None] | None = None
) -> Iterator[list[str]]:
    """Hold `count` of `names`, waiting until that many are free."""
    assert count <= len(names)
    # Borrowers go one at a time, or small jobs would starve a big one.
    turn = _take(["turn of " + ",".join(sorted(names))], 1, on_wait)
    try:
        held = _take(names, count, on_wait)
    finally:
        _release(turn)
    try:
        yield list(held)
    finally:
        _release(held)


def borrow_cores(ranks: int) -> contextlib.AbstractContextManager[object]:
    """Keep the workers of one pytest-xdist run from all starting big jobs at once.

    A lone rank runs on its worker's own core, and has no peer to keep waiting.
    """
    run = os.environ.get(_XDIST_RUN)
    if not run or ranks == 1:
        return contextlib.nullcontext()
    slots = [f"{run} core {n}" for n in range(RANKS_PER_CORE * len(os.sched_getaffinity(0)))]
    return borrow(slots, min(ranks, len(slots)))


def idle_cores() -> int:
    """Beside one rank. pytest-xdist's workers leave none."""
    return 0 if os.environ.get(_XDIST_RUN) else len(os.sched_getaffinity(0)) - 1


def _take(
    names: Sequence[str], count: int, on_wait: Callable[[], None] | None
) -> dict[str, socket.socket]:
    while True:
        held: dict[str, socket.socket] = {}
        for name in names:
            if len(held) < count and (lock := _try_lock(name)):
                held[name] = lock
        if len(held) == count:
            return held
        busy = [name for name in names if name not in held]
        _release(held)  # all or nothing: two borrowers with a part each would wait for ever
        if on_wait:
            on_wait()
            on_wait = None
        _wait_for_any(busy)


def _try_lock(name: str) -> socket.socket | None:
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(_address(name))
    except OSError as error:
        lock.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    lock.listen(socket.SOMAXCONN)
    return lock


def _wait_for_any(names: Sequence[str]) -> None:
    """A connection that is never accepted breaks when the holder lets go."""
    poller, timeout = select.poll(), None
    with contextlib.ExitStack() as stack:
        for name in names:
            waiter = stack.enter_context(socket.socket(socket.AF_UNIX))
            waiter.setblocking(False)
            outcome = waiter.connect_ex(_address(name))
            if outcome == errno.ECONNREFUSED:  # free already
                return
            if outcome:
                timeout = _MILLISECONDS_BETWEEN_TRIES
            else:
                poller.register(waiter, select.POLLIN)
        poller.poll(timeout)


def _release(held: dict[str, socket.socket]) -> None:
    for lock in held.values():
        lock.close()


def _address(name: str) -> str:
    return f"\0ampcheck-lock-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
