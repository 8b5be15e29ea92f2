"""Monitors one job's ranks until they return or one fails, and then stops them."""

import functools
import math
import selectors
import signal
import time
from collections.abc import Callable

from ampcheck import codec
from ampcheck.errors import AmpcheckError
from ampcheck.launch import failures, pauses
from ampcheck.launch.channel import Channel
from ampcheck.launch.handle import RankHandle
from ampcheck.launch.job import Job, RankFailure
from ampcheck.launch.messages import ErrorReport, RankSpec
from ampcheck.launch.peers import Peers
from ampcheck.launch.processes import send_signal
from ampcheck.launch.rank import STACK_SIGNAL
from ampcheck.launch.stalls import StallDetector, read_threads

# After a rank loses a peer, how long to wait for the failure that caused it.
_SECONDS_FOR_CAUSE = 5.0
_SECONDS_TO_EXIT = 60.0


class Watch:
    def __init__(self, job: Job, peers: Peers | None = None) -> None:
        self._job = job
        self._peers = peers
        self._ranks: dict[int, RankHandle] = {}
        self._failed: list[RankHandle] = []  # in the order in which they were reported
        self._stalls = StallDetector(job.stall_seconds)
        self._selector = selectors.PollSelector()
        self._server_died = False
        self._last_heartbeat: float | None = None

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        for rank in self._ranks.values():
            rank.close()
        self._selector.close()

    def start(self, server: Channel, spec: RankSpec) -> None:
        rank = self._ranks[spec["rank"]] = RankHandle(self._job, server, spec)
        self._register(rank.channel, functools.partial(self._on_rank_message, rank))
        self._register(rank.output, functools.partial(self._on_output, rank))
        if server not in self._selector.get_map():
            self._register(server, functools.partial(self._on_server_message, server))

    def finish(self, payload: bytes) -> list[object] | AmpcheckError:
        """Send the payload, and return the local results by rank or the failure.

        All ranks have exited when this returns.
        """
        self._ranks = dict(sorted(self._ranks.items()))
        ranks = self._ranks.values()
        for rank in ranks:
            rank.channel.send_bytes(payload)
        if peers := self._peers:
            for channel in peers.open_channels():
                self._register(channel, functools.partial(self._on_peer_message, peers, channel))
        self._wait(lambda: all(rank.pid or rank.exit_code is not None for rank in ranks))
        failure = self._monitor()
        if failure and peers:
            peers.send_failure(failure)
        self._stop_ranks()
        return failure or [rank.result for rank in ranks]

    @property
    def _remote_failure(self) -> AmpcheckError | None:
        return self._peers.failure if self._peers else None

    def _monitor(self) -> AmpcheckError | None:
        self._note_progress()
        while not self._failed:
            working = [rank for rank in self._ranks.values() if not rank.has_returned]
            if not working and self._peers:
                self._peers.send_returned()
            if not working and (not self._peers or self._peers.have_all_returned):
                return None
            if self._remote_failure:
                break
            if not self._stalls.seconds_to_tick() and (reason := self._check_for_stall(working)):
                return self._collect_hang(reason)
            self._poll(self._stalls.seconds_to_tick())
        return self._find_cause()

    def _check_for_stall(self, working: list[RankHandle]) -> str | None:
        by_rank = [read_threads([rank.pid] if rank.pid else []) for rank in working]
        threads = {tid: state for states in by_rank for tid, state in states.items()}
        main_threads = (threads.get(rank.pid or 0) for rank in working)
        if self._job.may_idle and not all(main and main.waits_for_rank for main in main_threads):
            self._note_progress()
            return None
        # A static graph waits in its executor's thread. A script's other threads may yet send.
        all_wait = all(any(state.waits_for_rank for state in own.values()) for own in by_rank)
        reason = self._stalls.tick(threads, all_wait and not (self._job.is_script or self._peers))
        if self._peers and not self._stalls.is_idle:
            self._peers.send_busy()
        if self._peers and not self._peers.have_all_started:
            self._stalls.reset_idle_time()
            return None
        return reason if working else None

    def _find_cause(self) -> AmpcheckError:
        def causes() -> list[RankHandle]:
            return [rank for rank in self._failed if not failures.is_peer_loss(rank)]

        def all_finished() -> bool:
            return all(rank.has_returned or rank in self._failed for rank in self._ranks.values())

        def is_known() -> bool:
            return bool(causes() or self._remote_failure or (all_finished() and not self._peers))

        self._wait(is_known, _SECONDS_FOR_CAUSE)
        if self._server_died:
            summary = "the process that started the ranks died, which killed them"
            return RankFailure("died", list(self._ranks), summary)
        if causes():
            return failures.failure_from_ranks(causes())
        if remote := self._remote_failure:
            if isinstance(remote, RankFailure) and remote.kind == "hung":
                return failures.merge_hangs(remote, self._collect_hang(""))
            return remote
        if all_finished():
            return failures.failure_from_ranks(self._failed)
        waiting = failures.format_ranks([rank.number for rank in self._failed])
        return self._collect_hang(f"{waiting} gave up waiting for the others")

    def _collect_hang(self, reason: str) -> RankFailure:
        stuck = [rank for rank in self._ranks.values() if not rank.has_reported]
        for rank in stuck:
            rank.read_output()
            rank.tail, rank.on_output = b"", None  # the stacks go in the failure's details
        # Stop all ranks first: the dump kills a rank, which would unblock those that wait for it.
        for number in (signal.SIGSTOP, STACK_SIGNAL, signal.SIGCONT):
            for rank in stuck:
                rank.signal(number)
        self._wait(lambda: all(rank.exit_code is not None for rank in stuck), _SECONDS_TO_EXIT)
        return failures.hang_failure(list(self._ranks.values()), reason)

    def _stop_ranks(self) -> None:
        """Stop all ranks. Those that have reported exit by themselves, to save coverage data."""

        def all_ended() -> bool:
            return all(rank.exit_code is not None for rank in self._ranks.values())

        for rank in self._ranks.values():
            if not rank.has_reported:
                rank.signal(signal.SIGKILL)
        for rank in self._ranks.values():
            rank.channel.send("exit")
        if not self._wait(all_ended, _SECONDS_TO_EXIT):
            for rank in self._ranks.values():
                rank.signal(signal.SIGKILL)
            self._wait(all_ended)

    def _wait(self, is_done: Callable[[], bool], seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while not is_done():
            left = deadline - time.monotonic()
            self._poll(min(max(left, 0.0), 60.0))
            if left <= 0:
                return is_done()
        return True

    def _register(self, source: Channel | int, on_readable: Callable[[], bool]) -> None:
        """Call `on_readable` whenever `source` is readable, until it returns False."""
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def _poll(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if not key.data():
                self._selector.unregister(key.fileobj)

    def _on_output(self, rank: RankHandle) -> bool:
        if self._job.on_output:  # when output is streamed, it counts as progress
            self._note_progress()
        return rank.read_output()

    def _on_peer_message(self, peers: Peers, channel: Channel) -> bool:
        if peers.read(channel):
            self._stalls.reset_idle_time()
        return not channel.ended

    def _on_rank_message(self, rank: RankHandle) -> bool:
        for kind, value in rank.channel.receive_ready():
            self._note_heartbeat()
            if kind == "returned":
                rank.result, rank.has_returned = value, True
            elif kind == "raised":
                rank.error = codec.convert(value, ErrorReport)
                self._failed.append(rank)
            elif kind == "moved":
                rank.pid = codec.convert(value, int)
            elif value is not None and self._job.on_progress:
                self._job.on_progress(str(value))
        return not rank.channel.ended

    def _on_server_message(self, server: Channel) -> bool:
        for kind, message in server.receive_ready():
            number, value = codec.convert(message, tuple[int, int])
            rank = self._ranks[number]
            if kind == "started":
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

    def _note_heartbeat(self) -> None:
        """Pauses count only from the first heartbeat, since a rank may first have to compile."""
        now = time.monotonic()
        pauses.note(self._job, now - (self._last_heartbeat or now))
        self._last_heartbeat, self._stalls.pause_limit = now, pauses.limit_of(self._job)
        self._note_progress()

    def _note_progress(self) -> None:
        self._stalls.progress()
        if self._peers:
            self._peers.send_busy()

    def _note_exit(self, rank: RankHandle, code: int) -> None:
        rank.exit_code = code
        rank.read_output()
        if self._job.is_script and code == 0 and rank.error is None:
            rank.has_returned = True
        elif rank not in self._failed:
            self._failed.append(rank)
