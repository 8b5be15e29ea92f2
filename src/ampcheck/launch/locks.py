"""Machine-wide locks that reserve GPUs and cores for one process at a time.

A lock is a name in Linux's abstract socket namespace. Unlike a lock file, it is visible to every
user and checkout, needs no writable folder, is released however its holder dies, and wakes its
waiters at once.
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
    """Lock any `count` of `names`, waiting until that many are free, and yield them."""
    assert count <= len(names)
    # Only one process acquires at a time, or small jobs would starve a large one.
    turn = _acquire(["turn of " + ",".join(sorted(names))], 1, on_wait)
    try:
        held = _acquire(names, count, on_wait)
    finally:
        _release(turn)
    try:
        yield list(held)
    finally:
        _release(held)


def borrow_cores(ranks: int) -> contextlib.AbstractContextManager[object]:
    """Reserve cores, so that pytest-xdist's workers do not all start large jobs at once.

    A one-rank job needs no reservation: it uses its worker's core, and no peer waits for it.
    """
    run = os.environ.get(_XDIST_RUN)
    if not run or ranks == 1:
        return contextlib.nullcontext()
    slots = [f"{run} core {n}" for n in range(RANKS_PER_CORE * len(os.sched_getaffinity(0)))]
    return borrow(slots, min(ranks, len(slots)))


def idle_cores() -> int:
    """Return the number of cores that one rank leaves idle. Under pytest-xdist there are none."""
    return 0 if os.environ.get(_XDIST_RUN) else len(os.sched_getaffinity(0)) - 1


def _acquire(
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
        _release(held)  # all or nothing: two partial holders would deadlock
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
    """Wait until any of these locks is released.

    The holder never accepts connections, so one stays queued until its socket closes.
    """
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
