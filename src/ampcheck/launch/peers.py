"""The connections between the launchers of a job that spans machines.

Paddle connects the ranks. Over these connections, launchers exchange their ranks' progress,
failures and results. Machine 0 relays all messages.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterator

from ampcheck import codec
from ampcheck.errors import AmpcheckError, SetupError, UsageError
from ampcheck.launch.channel import Channel
from ampcheck.launch.job import FailureKind, Job, Nodes, RankFailure, Unavailable
from ampcheck.launch.processes import reserved_port

SECONDS_TO_CONNECT = 900.0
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
        connection = next(iter(channels.values())).socket
        self.own_host: str = connection.getsockname()[0]
        self.master_host: str = connection.getpeername()[0] if nodes.rank else self.own_host
        self.failure: AmpcheckError | None = None
        """The first failure that another machine reported."""
        self._started = {nodes.rank}
        self._returned: set[int] = set()
        self._results: dict[int, list[object]] = {}
        self._has_sent_failure = False
        self._last_busy = 0.0

    @property
    def have_all_started(self) -> bool:
        return len(self._started) == self._nodes.nnodes

    @property
    def have_all_returned(self) -> bool:
        return len(self._returned) == self._nodes.nnodes

    def open_channels(self) -> list[Channel]:
        return [channel for channel in self._channels.values() if not channel.ended]

    def send_busy(self) -> None:
        if time.monotonic() - self._last_busy >= _SECONDS_BETWEEN_BUSY:
            self._last_busy = time.monotonic()
            self._broadcast("busy", self._nodes.rank)

    def send_returned(self) -> None:
        if self._nodes.rank not in self._returned:
            self._returned.add(self._nodes.rank)
            self._broadcast("returned", self._nodes.rank)

    def send_failure(self, error: AmpcheckError) -> None:
        if not (self.failure or self._has_sent_failure):
            self._has_sent_failure = True
            fields = [f[:_LONGEST_TEXT] if isinstance(f, str) else f for f in error.args]
            self._broadcast("failed", [self._nodes.rank, type(error).__name__, fields])

    def read(self, channel: Channel) -> bool:
        """Handle a readable channel's messages, and return whether there were any."""
        messages = channel.receive_ready()
        for kind, value in messages:
            match kind, value:
                case "results", dict(results):
                    self._results |= results
                    continue
                case "busy", int(machine):
                    self._started.add(machine)
                case "returned", int(machine):
                    self._returned.add(machine)
                case "failed", [int(machine), str(name), list(fields)]:
                    self.failure = self.failure or _rebuild_error(machine, name, fields)
            self._broadcast(kind, value, skip=channel)
        if channel.ended and len(self._results) < self._nodes.nnodes:
            machine = next(n for n, known in self._channels.items() if known is channel)
            lost = RankFailure("died", [], f"the launcher on machine {machine} has disconnected")
            self.send_failure(lost)
            self.failure = self.failure or lost
        return bool(messages)

    def gather(self, own: list[object]) -> list[object]:
        """Exchange results, and return those of all machines by rank.

        Results can fill the sockets' buffers, so machine 0 receives all of them before it sends.
        """
        self._results[self._nodes.rank] = own
        if self._nodes.rank:
            self._broadcast("results", {self._nodes.rank: own})
        for machine, channel in self._channels.items():
            while machine not in self._results:
                if self.failure:
                    raise self.failure
                self.read(channel)
        if not self._nodes.rank:
            self._broadcast("results", self._results)
        return [result for _, results in sorted(self._results.items()) for result in results]

    def disconnect(self) -> None:
        """Stop sending and drain the connections.

        Closing one with unread data would reset it and lose our last messages.
        """
        for channel in self.open_channels():
            with contextlib.suppress(OSError):
                channel.socket.shutdown(socket.SHUT_WR)
        for channel in self.open_channels():
            while channel.receive():
                pass

    def _broadcast(self, kind: str, value: object, skip: Channel | None = None) -> None:
        for channel in self.open_channels():
            if channel is not skip:
                channel.send(kind, value)


@contextlib.contextmanager
def connect_peers(nodes: Nodes, job: Job) -> Iterator[Peers]:
    """Wait for the other launchers to reach the same job. An error in the block is sent to them."""
    name = job.name or os.path.basename(job.target)
    description = f"{name} on {job.ranks} ranks of {nodes.nnodes} machines"
    with contextlib.ExitStack() as stack:
        peers = (_join if nodes.rank else _host)(nodes, description, stack)
        try:
            yield peers
        except AmpcheckError as error:
            peers.send_failure(error)
            peers.disconnect()
            raise


def _host(nodes: Nodes, description: str, stack: contextlib.ExitStack) -> Peers:
    try:
        listener = socket.create_server(nodes.address, backlog=nodes.nnodes)
    except OSError as error:
        raise SetupError(
            f"cannot listen on master={nodes.master}: {error.strerror}. "
            "It must be an address of machine 0, with a free port."
        ) from error
    deadline = time.monotonic() + SECONDS_TO_CONNECT
    channels: dict[int, Channel] = {}
    with listener:
        ports = [stack.enter_context(reserved_port(listener.getsockname()[0])) for _ in range(2)]
        while missing := sorted(set(range(1, nodes.nnodes)) - set(channels)):
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                channel = _open_channel(listener.accept()[0], stack)
            except TimeoutError:
                raise _timeout_error(nodes, missing) from None
            if not (greeting := _read_greeting(channel)):
                channel.close()
                continue
            machine, their_description = greeting
            if their_description != description or machine in channels:
                problem = (
                    f"machine 0 runs {description}, "
                    f"and machine {machine} runs {their_description}. "
                    "Run the same command on each machine, with a node rank of its own."
                )
                for recipient in (*channels.values(), channel):
                    recipient.send("refused", problem)
                raise UsageError(problem)
            channels[machine] = channel
    for channel in channels.values():
        channel.send("ports", ports)
    return Peers(nodes, channels, ports)


def _read_greeting(channel: Channel) -> tuple[int, str] | None:
    """Return the client's node rank and job, or None if it is no launcher (a health check, say)."""
    channel.socket.settimeout(_SECONDS_TO_GREET)
    with contextlib.suppress(ValueError, TypeError):
        if message := channel.receive():
            channel.socket.settimeout(_SECONDS_TO_ANSWER)
            return codec.convert(message[1], tuple[int, str])
    return None


def _join(nodes: Nodes, description: str, stack: contextlib.ExitStack) -> Peers:
    deadline = time.monotonic() + SECONDS_TO_CONNECT
    while time.monotonic() < deadline:
        connection = socket.socket()
        channel = _open_channel(connection, stack)
        try:
            connection.connect(nodes.address)
        except socket.gaierror as error:
            raise UsageError(f"master={nodes.master} is unknown here: {error.strerror}") from None
        except OSError:  # machine 0 has yet to reach this job
            channel.close()
            time.sleep(_SECONDS_BETWEEN_TRIES)
            continue
        channel.send("join", [nodes.rank, description])
        connection.settimeout(SECONDS_TO_CONNECT)
        kind, value = channel.receive() or ("", [])
        if kind == "refused":
            raise UsageError(value)
        if kind != "ports":
            raise SetupError(f"machine 0 at master={nodes.master} ended before the job began")
        connection.settimeout(_SECONDS_TO_ANSWER)
        return Peers(nodes, {0: channel}, codec.convert(value, list[int]))
    raise _timeout_error(nodes, [0])


def _open_channel(end: socket.socket, stack: contextlib.ExitStack) -> Channel:
    end.settimeout(_SECONDS_TO_ANSWER)
    # Keepalives detect a machine that goes down without closing its connections.
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    return stack.enter_context(contextlib.closing(Channel(end)))


def _timeout_error(nodes: Nodes, machines: list[int]) -> SetupError:
    return SetupError(
        f"machine {', '.join(map(str, machines))} did not connect to master={nodes.master} "
        f"within {SECONDS_TO_CONNECT:g} s. "
        "Run the same command on each machine, with a node rank of its own."
    )


def _rebuild_error(machine: int, name: str, fields: list[object]) -> AmpcheckError:
    if name == RankFailure.__name__:
        return RankFailure(
            *codec.convert(fields, tuple[FailureKind, list[int], str, str, int, dict[str, str]])
        )
    return _ERRORS.get(name, SetupError)(f"on machine {machine}: {fields[0]}")
