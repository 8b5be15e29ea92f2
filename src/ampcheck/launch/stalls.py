"""Distinguishes a deadlock from a slow machine by the states of the ranks' threads.

A timeout cannot do that, as a healthy step can take any time under load. A rank that is waiting for
a core is runnable, and a deadlocked rank sleeps. Gloo's threads wake every few milliseconds to poll
in both cases, so short wake-ups do not count as work.
"""

import contextlib
import ctypes
import math
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

DEFAULT_STALL_SECONDS = 20.0
_DEADLOCK_SECONDS = 1.0
"""The limit while every rank is blocked on another, so that none can go on."""
SPIN_FACTOR = 30
"""A thread may compute for this many times the stall limit between heartbeats."""
_SILENCE_FACTOR, _LEAST_SILENCE_SECONDS = 90, 600.0
_LONGEST_POLL_SECONDS = 0.0005
_NAME_WHILE_WAITING = b"waits-for-rank"  # also in cpu_half/csrc/wire_unix.cc
_PR_SET_NAME, _PR_GET_NAME = 15, 16


@dataclass(frozen=True)
class ThreadState:
    is_main: bool
    is_runnable: bool
    cpu_seconds: float
    sleeps: int
    waits_for_rank: bool = False
    """Whether it is blocked on another rank. This is known only for CPU ranks on one machine."""

    def worked_since(self, before: "ThreadState") -> bool:
        sleeps = self.sleeps - before.sleeps
        if self.is_runnable and (self.is_main or (before.is_runnable and not sleeps)):
            return True
        return self.cpu_seconds - before.cpu_seconds > _LONGEST_POLL_SECONDS * (sleeps + 1)


class StallDetector:
    """Call `progress` at each heartbeat, and `tick` whenever `seconds_to_tick` has run out."""

    def __init__(self, stall_seconds: float | None) -> None:
        self._limit = DEFAULT_STALL_SECONDS if stall_seconds is None else stall_seconds
        self._period = min(max(self._limit / 4, 0.05), 1.0)
        self.pause_limit = math.inf
        """The most time between heartbeats, not counting the wait for a core. See `pauses`."""
        self.progress()

    def progress(self) -> None:
        self._due = time.monotonic() + self._period
        self._threads: dict[int, ThreadState] = {}
        self._at_last_progress: dict[int, ThreadState] = {}
        self._idle = self._idle_in_all = self._silent = self._blocked = 0.0

    def reset_idle_time(self) -> None:
        self._idle = 0.0

    @property
    def is_idle(self) -> bool:
        return self._idle > 0

    def seconds_to_tick(self) -> float:
        return max(self._due - time.monotonic(), 0.0)

    def tick(self, threads: dict[int, ThreadState], all_wait: bool = False) -> str | None:
        """Describe the stall, if there is one. `all_wait`: each rank is blocked on another."""
        # Ticks are counted rather than timed, so suspending the launcher (Ctrl-Z) is not a stall.
        self._due = time.monotonic() + self._period
        self._silent += self._period
        before, self._threads = self._threads, threads
        self._at_last_progress = {
            tid: self._at_last_progress.get(tid, now) for tid, now in threads.items()
        }
        busy = any(
            tid not in before or now.worked_since(before[tid]) for tid, now in threads.items()
        )
        self._idle = 0.0 if busy else self._idle + self._period
        self._idle_in_all += 0.0 if busy else self._period
        has_woken = any(
            now.is_runnable or (now.waits_for_rank and now != before.get(tid))
            for tid, now in threads.items()
        )
        self._blocked = self._blocked + self._period if all_wait and not (busy or has_woken) else 0
        if self._blocked >= _DEADLOCK_SECONDS and math.isfinite(self._limit):
            return "every rank is waiting for another"
        if self._idle >= self._limit:
            return f"no rank made progress or used the CPU for {self._limit:g} s"
        spent = [
            now.cpu_seconds - self._at_last_progress[tid].cpu_seconds
            for tid, now in threads.items()
        ]
        if max(spent, default=0.0) + self._idle_in_all >= self.pause_limit:
            return f"no progress for {self.pause_limit:.0f} s, far longer than on the base"
        if max(spent, default=0.0) >= SPIN_FACTOR * self._limit:
            return f"no progress in {SPIN_FACTOR * self._limit:g} s of CPU time"
        if self._silent >= max(_SILENCE_FACTOR * self._limit, _LEAST_SILENCE_SECONDS):
            return f"no progress for {self._silent:.0f} s"
        return None


@contextlib.contextmanager
def waiting_for_ranks() -> Iterator[None]:
    """On a rank, show the launcher that only another rank can wake this thread."""
    prctl, name = ctypes.CDLL(None).prctl, ctypes.create_string_buffer(16)
    prctl(_PR_GET_NAME, name)
    prctl(_PR_SET_NAME, _NAME_WHILE_WAITING)
    yield
    prctl(_PR_SET_NAME, name)


def read_threads(pids: Iterable[int]) -> dict[int, ThreadState]:
    """Return the state of each thread of these processes and their descendants, by thread id."""
    return dict(thread for pid in pids for thread in _threads_of(pid))


def _threads_of(pid: int) -> Iterator[tuple[int, ThreadState]]:
    try:
        tids = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return
    for tid in tids:
        folder = Path(f"/proc/{pid}/task/{tid}")
        with contextlib.suppress(OSError):  # the thread has ended, or `children` is absent
            yield tid, _read_thread(folder, is_main=tid == pid)
            for child in (folder / "children").read_bytes().split():
                yield from _threads_of(int(child))


def _read_thread(folder: Path, is_main: bool) -> ThreadState:
    name, _, fields = (folder / "stat").read_bytes().rpartition(b")")
    stat = fields.split()
    cpu_seconds = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK")
    with contextlib.suppress(OSError):  # schedstat is more precise, where the kernel has it
        cpu_seconds = int((folder / "schedstat").read_bytes().split()[0]) / 1e9 or cpu_seconds
    sleeps = (folder / "status").read_bytes().partition(b"\nvoluntary_ctxt_switches:")[2].split()
    waits = name.endswith(_NAME_WHILE_WAITING) and stat[0] == b"S"  # a debugger's stop is "t"
    is_runnable = stat[0] in b"RDt"  # "t" waits for its tracer, which may be copying a large file
    return ThreadState(is_main, is_runnable, cpu_seconds, int(sleeps[0]) if sleeps else 0, waits)
