"""Follow one job's ranks from their start to their results or first failure, and end them."""

import functools
import math
import selectors
import signal
import time
from collections.abc import Callable
from typing import Any

from ampcheck.errors import AmpcheckError
from ampcheck.launch import blame
from ampcheck.launch.activity import StallClock, read_threads
from ampcheck.launch.channel import Channel, frame
from ampcheck.launch.handle import RankHandle
from ampcheck.launch.job import Job, RankFailure
from ampcheck.launch.processes import send_signal
from ampcheck.launch.rank import STACK_SIGNAL

# How long a rank's complaint about a lost peer waits for the real cause to show.
_SECONDS_FOR_CAUSE = 5.0
_SECONDS_TO_EXIT = 60.0


class Watch:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._ranks: dict[int, RankHandle] = {}
        self._failed: list[RankHandle] = []  # in the order in which we learnt of it
        self._clock = StallClock(job.stall_seconds)
        self._selector = selectors.PollSelector()
        self._server_died = False

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        for rank in self._ranks.values():
            rank.close()
        self._selector.close()

    def start(self, number: int, server: Channel, order: dict[str, Any]) -> None:
        rank = self._ranks[number] = RankHandle(self._job, number, server, order)
        self._listen(rank.channel, functools.partial(self._hear_rank, rank))
        self._listen(rank.output, functools.partial(self._hear_output, rank))
        if server not in self._selector.get_map():
            self._listen(server, functools.partial(self._hear_server, server))

    def finish(self, payload: bytes) -> list[Any] | AmpcheckError:
        """The results by rank, or what went wrong. Either way every rank has ended."""
        for rank in self._ranks.values():
            rank.channel.send_frame(payload)
        self._wait(lambda: all(rank.pid for rank in self._ranks.values()) or self._server_died)
        self._clock.progress()
        failure = self._follow()
        self._dismiss()
        return failure or [rank.result for rank in self._ranks.values()]

    def _follow(self) -> AmpcheckError | None:
        ranks = self._ranks.values()
        while not (self._failed or self._server_died or all(rank.has_returned for rank in ranks)):
            self._hear(self._clock.seconds_to_tick())
            if not self._clock.seconds_to_tick():
                pids = [rank.pid for rank in ranks if rank.pid and not rank.has_reported]
                if pids and (reason := self._clock.tick(read_threads(pids))):
                    return self._hang(reason)
        if self._server_died:
            summary = "the process that started the ranks died, and they with it"
            return RankFailure("died", list(self._ranks), summary)
        return self._find_cause() if self._failed else None

    def _find_cause(self) -> AmpcheckError:
        def culprits() -> list[RankHandle]:
            return [rank for rank in self._failed if not blame.only_lost_a_peer(rank)]

        def all_settled() -> bool:
            return all(r.has_returned or blame.has_failed(r) for r in self._ranks.values())

        self._wait(lambda: bool(culprits()) or all_settled(), _SECONDS_FOR_CAUSE)
        if culprits() or all_settled():
            return blame.failure_of(culprits() or self._failed)
        waiting = blame.name_ranks([rank.number for rank in self._failed])
        return self._hang(f"{waiting} gave up waiting for the others")

    def _hang(self, reason: str) -> RankFailure:
        stuck = [rank for rank in self._ranks.values() if not rank.has_reported]
        for rank in stuck:
            rank.read_output()
            rank.tail = b""
        # All are stopped first: the signal ends a rank, which would release those waiting for it.
        for number in (signal.SIGSTOP, STACK_SIGNAL, signal.SIGCONT):
            for rank in stuck:
                rank.signal(number)
        self._wait(lambda: all(rank.exit_code is not None for rank in stuck), _SECONDS_TO_EXIT)
        return blame.hang_of(list(self._ranks.values()), reason)

    def _dismiss(self) -> None:
        """Ranks that have reported leave by themselves, and so save their coverage data."""

        def all_ended() -> bool:
            return all(rank.exit_code is not None for rank in self._ranks.values())

        for rank in self._ranks.values():
            if not rank.has_reported:
                rank.signal(signal.SIGKILL)
        for rank in self._ranks.values():
            rank.channel.send_frame(frame("leave"))
        if not self._wait(all_ended, _SECONDS_TO_EXIT):
            for rank in self._ranks.values():
                rank.signal(signal.SIGKILL)
            self._wait(all_ended)

    def _wait(self, is_done: Callable[[], bool], seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while not is_done():
            left = deadline - time.monotonic()
            self._hear(min(max(left, 0.0), 60.0))
            if left <= 0:
                return is_done()
        return True

    def _listen(self, source: Channel | int, hear: Callable[[], bool]) -> None:
        self._selector.register(source, selectors.EVENT_READ, hear)

    def _hear(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if not key.data():
                self._selector.unregister(key.fileobj)

    def _hear_output(self, rank: RankHandle) -> bool:
        if self._job.on_output:  # somebody is reading along, to whom output is progress
            self._clock.progress()
        return rank.read_output()

    def _hear_rank(self, rank: RankHandle) -> bool:
        for word, value in rank.channel.receive_ready():
            self._clock.progress()
            if word == "returned":
                rank.result, rank.has_returned = value, True
            elif word == "raised":
                rank.error = value
                self._failed.append(rank)
            elif value is not None and self._job.on_progress:
                self._job.on_progress(value)
        return not rank.channel.ended

    def _hear_server(self, server: Channel) -> bool:
        for word, (number, value) in server.receive_ready():
            rank = self._ranks[number]
            if word == "started":
                rank.pid = value
            else:
                self._note_exit(rank, value)
        if server.ended:
            for rank in self._ranks.values():
                if rank.server is server and rank.exit_code is None:
                    self._server_died = True
                    if rank.pid:
                        send_signal(-rank.pid, signal.SIGKILL)
                    self._note_exit(rank, -signal.SIGKILL)
        return not server.ended

    def _note_exit(self, rank: RankHandle, code: int) -> None:
        rank.exit_code = code
        rank.read_output()
        if rank not in self._failed:
            self._failed.append(rank)
