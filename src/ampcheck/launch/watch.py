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
from ampcheck.launch.peers import Peers
from ampcheck.launch.processes import send_signal
from ampcheck.launch.rank import STACK_SIGNAL

# How long a rank's complaint about a lost peer waits for the real cause to show.
_SECONDS_FOR_CAUSE = 5.0
_SECONDS_TO_EXIT = 60.0


class Watch:
    def __init__(self, job: Job, peers: Peers | None = None) -> None:
        self._job = job
        self._peers = peers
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
        """This machine's results by rank, or what went wrong. Either way its ranks have ended."""
        self._ranks = dict(sorted(self._ranks.items()))
        ranks = self._ranks.values()
        for rank in ranks:
            rank.channel.send_frame(payload)
        if peers := self._peers:
            for channel in peers.open_channels():
                self._listen(channel, functools.partial(self._hear_peer, peers, channel))
        self._wait(lambda: all(rank.pid or rank.exit_code is not None for rank in ranks))
        failure = self._follow()
        if failure and peers:
            peers.tell_failure(failure)
        self._dismiss()
        return failure or [rank.result for rank in ranks]

    @property
    def _failure_elsewhere(self) -> AmpcheckError | None:
        return self._peers.failure if self._peers else None

    def _follow(self) -> AmpcheckError | None:
        self._note_progress()
        while not self._failed:
            working = [rank for rank in self._ranks.values() if not rank.has_returned]
            if not working and self._peers:
                self._peers.tell_returned()
            if not working and (not self._peers or self._peers.have_all_returned):
                return None
            if self._failure_elsewhere:
                break
            if not self._clock.seconds_to_tick() and (reason := self._tick(working)):
                return self._hang(reason)
            self._hear(self._clock.seconds_to_tick())
        return self._find_cause()

    def _tick(self, working: list[RankHandle]) -> str | None:
        threads = read_threads(rank.pid for rank in working if rank.pid)
        mains = (threads.get(rank.pid or 0) for rank in working)
        if self._job.may_idle and not all(main and main.waits_for_rank for main in mains):
            self._note_progress()
            return None
        reason = self._clock.tick(threads)
        if self._peers and not self._clock.is_idle:
            self._peers.tell_busy()
        if self._peers and not self._peers.have_all_started:
            self._clock.busy_elsewhere()
            return None
        return reason if working else None

    def _find_cause(self) -> AmpcheckError:
        def culprits() -> list[RankHandle]:
            return [rank for rank in self._failed if not blame.only_lost_a_peer(rank)]

        def all_settled() -> bool:
            return all(rank.has_returned or rank in self._failed for rank in self._ranks.values())

        def is_known() -> bool:
            return bool(
                culprits() or self._failure_elsewhere or (all_settled() and not self._peers)
            )

        self._wait(is_known, _SECONDS_FOR_CAUSE)
        if self._server_died:
            summary = "the process that started the ranks died, and they with it"
            return RankFailure("died", list(self._ranks), summary)
        if culprits():
            return blame.failure_of(culprits())
        if elsewhere := self._failure_elsewhere:
            if isinstance(elsewhere, RankFailure) and elsewhere.kind == "hung":
                return blame.joined_hangs(elsewhere, self._hang(""))
            return elsewhere
        if all_settled():
            return blame.failure_of(self._failed)
        waiting = blame.name_ranks([rank.number for rank in self._failed])
        return self._hang(f"{waiting} gave up waiting for the others")

    def _hang(self, reason: str) -> RankFailure:
        stuck = [rank for rank in self._ranks.values() if not rank.has_reported]
        for rank in stuck:
            rank.read_output()
            rank.tail, rank.on_output = b"", None  # the stacks go in the failure's details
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
            self._note_progress()
        return rank.read_output()

    def _hear_peer(self, peers: Peers, channel: Channel) -> bool:
        if peers.hear(channel):
            self._clock.busy_elsewhere()
        return not channel.ended

    def _hear_rank(self, rank: RankHandle) -> bool:
        for word, value in rank.channel.receive_ready():
            self._note_progress()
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

    def _note_progress(self) -> None:
        self._clock.progress()
        if self._peers:
            self._peers.tell_busy()

    def _note_exit(self, rank: RankHandle, code: int) -> None:
        rank.exit_code = code
        rank.read_output()
        if self._job.is_script and code == 0 and rank.error is None:
            rank.has_returned = True
        elif rank not in self._failed:
            self._failed.append(rank)
