"""The link between the launchers of a job that spans machines.

Paddle connects the ranks. This tells each launcher what only another one knows: that its ranks
are slow and not stuck, why they failed, and what they returned. Machine 0 is the hub.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

from ampcheck.errors import AmpcheckError, SetupError, UsageError
from ampcheck.launch.channel import Channel
from ampcheck.launch.job import Job, Nodes, RankFailure, Unavailable
from ampcheck.launch.processes import reserved_port

SECONDS_TO_MEET = 900.0
_SECONDS_TO_GREET = 30.0
_SECONDS_TO_ANSWER = 120.0
_SECONDS_BETWEEN_TRIES = 0.2
_SECONDS_BETWEEN_BUSY = 0.1
_LONGEST_TEXT = 30_000  # two machines that fail at once must not block each other's sends
_ERRORS = {kind.__name__: kind for kind in (UsageError, SetupError, Unavailable)}


class Peers:
    def __init__(self, nodes: Nodes, channels: dict[int, Channel], ports: list[int]) -> None:
        self._nodes = nodes
        self._channels = channels
        self.launch_port, self.store_port = ports
        link = next(iter(channels.values())).socket
        self.own_host: str = link.getsockname()[0]
        self.master_host: str = link.getpeername()[0] if nodes.rank else self.own_host
        self.failure: AmpcheckError | None = None
        """The first that another machine reported."""
        self._started = {nodes.rank}
        self._returned: set[int] = set()
        self._results: dict[int, list[Any]] = {}
        self._has_told_failure = False
        self._last_busy = 0.0

    @property
    def have_all_started(self) -> bool:
        return len(self._started) == self._nodes.nnodes

    @property
    def have_all_returned(self) -> bool:
        return len(self._returned) == self._nodes.nnodes

    def open_channels(self) -> list[Channel]:
        return [channel for channel in self._channels.values() if not channel.ended]

    def tell_busy(self) -> None:
        if time.monotonic() - self._last_busy >= _SECONDS_BETWEEN_BUSY:
            self._last_busy = time.monotonic()
            self._tell("busy", self._nodes.rank)

    def tell_returned(self) -> None:
        if self._nodes.rank not in self._returned:
            self._returned.add(self._nodes.rank)
            self._tell("returned", self._nodes.rank)

    def tell_failure(self, error: AmpcheckError) -> None:
        if not (self.failure or self._has_told_failure):
            self._has_told_failure = True
            fields = [f[:_LONGEST_TEXT] if isinstance(f, str) else f for f in error.args]
            self._tell("failed", [self._nodes.rank, type(error).__name__, fields])

    def hear(self, channel: Channel) -> bool:
        """Take in what a readable channel has. True if another machine's ranks are at work."""
        messages = channel.receive_ready()
        for word, value in messages:
            if word == "results":
                self._results |= value
                continue
            if word == "busy":
                self._started.add(value)
            elif word == "returned":
                self._returned.add(value)
            elif word == "failed":
                self.failure = self.failure or _rebuild_error(*value)
            self._tell(word, value, but=channel)
        if channel.ended and not self._has_all_results():
            machine = next(n for n, known in self._channels.items() if known is channel)
            lost = RankFailure("died", [], f"the launcher on machine {machine} has gone")
            self.tell_failure(lost)
            self.failure = self.failure or lost
        return bool(messages)

    def gather(self, own: list[Any]) -> list[Any]:
        """Every machine's results, by rank. They are big, so the hub listens before it speaks."""
        self._results[self._nodes.rank] = own
        if self._nodes.rank:
            self._tell("results", {self._nodes.rank: own})
        for machine, channel in self._channels.items():
            while machine not in self._results:
                if self.failure:
                    raise self.failure
                self.hear(channel)
        if not self._nodes.rank:
            self._tell("results", self._results)
        return [result for _, results in sorted(self._results.items()) for result in results]

    def part(self) -> None:
        """To close with words unread would reset the link, and lose our own last ones."""
        for channel in self.open_channels():
            with contextlib.suppress(OSError):
                channel.socket.shutdown(socket.SHUT_WR)
        for channel in self.open_channels():
            while channel.receive():
                pass

    def _has_all_results(self) -> bool:
        return len(self._results) == self._nodes.nnodes

    def _tell(self, word: str, value: Any, but: Channel | None = None) -> None:
        for channel in self.open_channels():
            if channel is not but:
                channel.send(word, value)


@contextlib.contextmanager
def meet_peers(nodes: Nodes, job: Job) -> Iterator[Peers]:
    """Wait for the other launchers to reach the same job. They learn of any error in the block."""
    name = job.name or os.path.basename(job.target)
    errand = f"{name} on {job.ranks} ranks of {nodes.nnodes} machines"
    with contextlib.ExitStack() as stack:
        peers = (_join if nodes.rank else _host)(nodes, errand, stack)
        try:
            yield peers
        except AmpcheckError as error:
            peers.tell_failure(error)
            peers.part()
            raise


def _host(nodes: Nodes, errand: str, stack: contextlib.ExitStack) -> Peers:
    try:
        door = socket.create_server(nodes.address, backlog=nodes.nnodes)
    except OSError as error:
        raise SetupError(
            f"cannot listen on master={nodes.master}: {error.strerror}. "
            "It must be an address of machine 0, with a free port."
        ) from error
    deadline = time.monotonic() + SECONDS_TO_MEET
    channels: dict[int, Channel] = {}
    with door:
        ports = [stack.enter_context(reserved_port(door.getsockname()[0])) for _ in range(2)]
        while missing := sorted(set(range(1, nodes.nnodes)) - set(channels)):
            door.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                channel = _link(door.accept()[0], stack)
            except TimeoutError:
                raise _not_met(nodes, missing) from None
            if not (greeting := _greeting(channel)):
                channel.close()
                continue
            machine, their_errand = greeting
            if their_errand != errand or machine in channels:
                complaint = (
                    f"machine 0 runs {errand}, and machine {machine} runs {their_errand}. "
                    "Run the same command on each machine, with a node rank of its own."
                )
                for told in (*channels.values(), channel):
                    told.send("refused", complaint)
                raise UsageError(complaint)
            channels[machine] = channel
    for channel in channels.values():
        channel.send("ports", ports)
    return Peers(nodes, channels, ports)


def _greeting(channel: Channel) -> tuple[int, str] | None:
    """None from a caller that is no launcher: a cluster's health check, say."""
    channel.socket.settimeout(_SECONDS_TO_GREET)
    with contextlib.suppress(ValueError, TypeError):
        if message := channel.receive():
            machine, errand = message[1]
            channel.socket.settimeout(_SECONDS_TO_ANSWER)
            return int(machine), str(errand)
    return None


def _join(nodes: Nodes, errand: str, stack: contextlib.ExitStack) -> Peers:
    deadline = time.monotonic() + SECONDS_TO_MEET
    while time.monotonic() < deadline:
        link = socket.socket()
        channel = _link(link, stack)
        try:
            link.connect(nodes.address)
        except socket.gaierror as error:
            raise UsageError(f"master={nodes.master} is unknown here: {error.strerror}") from None
        except OSError:  # machine 0 has yet to reach this job
            channel.close()
            time.sleep(_SECONDS_BETWEEN_TRIES)
            continue
        channel.send("join", [nodes.rank, errand])
        link.settimeout(SECONDS_TO_MEET)
        word, value = channel.receive() or ("", [])
        if word == "refused":
            raise UsageError(value)
        if word != "ports":
            raise SetupError(f"machine 0 at master={nodes.master} ended before the job began")
        link.settimeout(_SECONDS_TO_ANSWER)
        return Peers(nodes, {0: channel}, value)
    raise _not_met(nodes, [0])


def _link(end: socket.socket, stack: contextlib.ExitStack) -> Channel:
    end.settimeout(_SECONDS_TO_ANSWER)
    # A machine that loses power says no goodbye.
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    return stack.enter_context(contextlib.closing(Channel(end)))


def _not_met(nodes: Nodes, machines: list[int]) -> SetupError:
    return SetupError(
        f"machine {', '.join(map(str, machines))} did not come to master={nodes.master} within "
        f"{SECONDS_TO_MEET:g} s. Run the same command on each machine, with a node rank of its own."
    )


def _rebuild_error(machine: int, name: str, fields: list[Any]) -> AmpcheckError:
    if name == RankFailure.__name__:
        return RankFailure(*fields)
    return _ERRORS.get(name, SetupError)(f"on machine {machine}: {fields[0]}")
