"""Runs a script that calls `paddle.distributed.spawn`, with the ranks as its workers.

As under Paddle, the code around `spawn` runs once, and each worker is a fresh process. Only rank 0
starts such a script, after forking the process that will be worker 0. The others wait. If rank 0
turns out to train without `spawn`, they start the script as ordinary ranks.
"""

import contextlib
import ctypes
import functools
import multiprocessing.spawn
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing import context, resource_sharer
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from types import ModuleType, SimpleNamespace
from typing import NoReturn

from ampcheck.errors import SetupError, UsageError
from ampcheck.launch import environment, rank
from ampcheck.launch.processes import is_same_user
from ampcheck.paddle_types import Place

_POLL_SECONDS = 0.02
_SECONDS_TO_NOTICE_A_DEATH = 5
"""How long the launcher is given to end the job, after a worker has gone without a result."""
_ENDED_ALONE = (
    "the script ended without calling its spawn or forming a process group, so it ran only once"
)


class Role:
    """What a process does with the script. An ordinary rank runs all of it."""

    name = "rank"
    refusal = (
        "the script calls spawn in a module that ampcheck did not find among its imports, or "
        "after it has formed a process group or computed gradients. Call spawn from the script "
        "itself, and do the rest in the worker"
    )

    def run(self, script: Callable[[], None]) -> None:
        script()

    def after_import(self, paddle: ModuleType) -> None:
        pass

    def spawn(self, *_: object, **__: object) -> "_Workers":
        raise UsageError(self.refusal)

    def note_step(self) -> None:
        """Called after each optimizer step of a script that is being checked."""

    def finish(self) -> None:
        """Called after a success, once the process has flushed its files."""


class _Unneeded(Role):
    def run(self, script: Callable[[], None]) -> None:
        pass


class _Worker(Role):
    name = "worker"
    refusal = 'a worker calls spawn again. Call it only under `if __name__ == "__main__":`'

    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self._result: object = None
        if rank.own_number() == 0:
            rank.continue_in(os.getpid())

    def run(self, script: Callable[[], None]) -> None:
        variables, preparation = self._parent.recv()
        os.environ.update(variables)
        multiprocessing.spawn.prepare(preparation)  # imports the script as `__mp_main__`
        function, arguments = self._parent.recv()
        self._result = function(*arguments)

    def finish(self) -> None:
        self._parent.send(self._result)
        if (
            rank.own_number() == 0
        ):  # the job ends when this rank returns, so it waits for the parent
            rank.continue_in(os.getppid())
            _receive(self._parent)


class _Workers:
    """What `spawn` returns."""

    def __init__(self, connections: list[Connection]) -> None:
        self.return_queues = [queue.SimpleQueue[object]() for _ in connections]
        pairs = zip(connections, self.return_queues, strict=True)
        self._threads = [threading.Thread(target=_await_result, args=pair) for pair in pairs]
        for thread in self._threads:
            thread.start()

    def join(self, timeout: float | None = None) -> bool:
        for thread in self._threads:
            thread.join(timeout)
        return not any(thread.is_alive() for thread in self._threads)

    def __getattr__(self, name: str) -> NoReturn:
        raise UsageError(
            f"the script reads `{name}` of spawn's result. Under ampcheck the workers are not its "
            "child processes, so that result has only `join` and `return_queues`"
        )


class _Parent(Role):
    def __init__(self, waiting: list[Connection], first_worker: int) -> None:
        self._waiting, self._first_worker = waiting, first_worker
        self._store, self._order = os.environ["PADDLE_MASTER"], ""

    def after_import(self, paddle: ModuleType) -> None:
        def cuda_places(device_ids: Iterable[int] = ()) -> list[Place]:
            """The parent sees every GPU, and a rank sees its own."""
            own = range(len(self._waiting) if self._can_spawn() else 1)
            return [paddle.CUDAPlace(number) for number in device_ids or own]

        paddle.static.cuda_places = cuda_places
        ways_to_train = (paddle.Tensor, "backward"), (paddle.autograd, "backward"), (paddle, "grad")
        for owner, name in ways_to_train if len(self._waiting) > 1 else ():
            setattr(owner, name, self._starting_ranks(getattr(owner, name)))

    def spawn(  # type: ignore[override]
        self,
        func: Callable[..., object],
        args: Iterable[object] = (),
        nprocs: int = -1,
        join: bool = True,
        *_: object,
        **__: object,
    ) -> _Workers:
        if self._order == "work":
            raise UsageError("the script calls spawn twice. Do all the ranks' work in one worker")
        if not self._can_spawn():
            raise UsageError(self.refusal)
        if nprocs not in (-1, ranks := len(self._waiting)):
            raise UsageError(f"the script spawns {nprocs} ranks, not {ranks}. Give -n {nprocs}")
        of_ranks = environment.group_variables(0, 1, 0)  # each worker keeps its own
        variables = {name: value for name, value in os.environ.items() if name not in of_ranks}
        start = _pickled((variables, multiprocessing.spawn.get_preparation_data("worker")))
        calls = [_pickled((func, args)) for _ in self._waiting]
        threading.Thread(target=_exit_like, args=[self._first_worker], daemon=True).start()
        self._send_order("work")
        for connection in self._waiting:
            connection.send_bytes(start)
        for connection, call in zip(self._waiting, calls, strict=True):
            connection.send_bytes(call)
        workers = _Workers(self._waiting)
        if join:
            workers.join()
        return workers

    def note_step(self) -> None:
        """A rank reports the steps of one process, so those of the other would go unchecked."""
        if self._order == "work":
            raise UsageError(
                "the script steps an optimizer after it has called spawn, outside the workers. "
                "Do all the training in the worker"
            )
        self._send_order("run the script")

    def finish(self) -> None:
        if self._order == "work":
            self._waiting[0].send(None)
            threading.Event().wait()  # worker 0 reports to the launcher, and then both exit
        elif self._can_spawn() and len(self._waiting) > 1:
            rank.heartbeat(_ENDED_ALONE)
        self._send_order("stop")

    def _starting_ranks(self, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def start_ranks_and_call(*arguments: object, **options: object) -> object:
            self._send_order("run the script")
            return function(*arguments, **options)

        return start_ranks_and_call

    def _can_spawn(self) -> bool:
        return not (self._order or _is_listening(self._store))

    def _send_order(self, order: str) -> None:
        """Only the first order counts. Worker 0 gets it last, since it forms the process group."""
        if not self._order:
            self._order = order if self._can_spawn() else "run the script"
            for connection in reversed(self._waiting):
                with contextlib.suppress(ConnectionError):  # it has seen the process group
                    connection.send(self._order)


@functools.cache
def take_role(may_spawn: bool) -> Role:
    """Return this process's role, once that is known. Call it before setting anything up."""
    if not may_spawn:
        return Role()
    store = os.environ["PADDLE_MASTER"]
    address = f"\0ampcheck-spawn-{store}"
    if rank.own_number() == 0 and (first_worker := os.fork()):
        return _Parent(_accept_ranks(address), first_worker)
    parent = _connect(address)
    while not (_is_listening(store) or parent.poll(_POLL_SECONDS)):
        pass
    order = _receive(parent) if parent.poll() else "run the script"
    if order == "work":
        return _Worker(parent)
    if rank.own_number() == 0:
        os._exit(0)
    return _Unneeded() if order == "stop" else Role()


def _accept_ranks(address: str) -> list[Connection]:
    ranks = int(os.environ["PADDLE_TRAINERS_NUM"])
    by_rank: dict[int, Connection] = {}
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        while len(by_rank) < ranks:
            connection = _own_users(listener.accept()[0])
            by_rank[connection.recv()] = connection
    return [by_rank[number] for number in range(ranks)]


def _connect(address: str) -> Connection:
    with socket.socket(socket.AF_UNIX) as end:
        while end.connect_ex(address):
            time.sleep(_POLL_SECONDS)
        connection = _own_users(end)
    connection.send(rank.own_number())
    return connection


def _own_users(end: socket.socket) -> Connection:
    if not is_same_user(end):
        raise SetupError("another user's process has connected to the ranks. Run it again")
    return Connection(end.detach())


def _receive(parent: Connection) -> object:
    """Exit quietly if the parent has failed, so that the launcher reports only its failure."""
    try:
        return parent.recv()
    except (EOFError, ConnectionError):
        os._exit(0)


def _is_listening(store: str) -> bool:
    """Return whether rank 0 is forming a process group, which Paddle's C++ can do by itself."""
    host, _, port = store.rpartition(":")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, int(port)))
        except OSError:
            return True
    return False


def _pickled(value: object) -> bytes:
    """Pickle as multiprocessing does for a new process, which may get queues, pipes and locks."""
    starter = SimpleNamespace(duplicate_for_child=lambda file: file, DupFd=resource_sharer.DupFd)
    context.set_spawning_popen(starter)  # type: ignore[arg-type]
    try:
        return bytes(ForkingPickler.dumps(value))
    finally:
        context.set_spawning_popen(None)


def _await_result(worker: Connection, results: "queue.SimpleQueue[object]") -> None:
    try:
        results.put(worker.recv())
    except (EOFError, ConnectionError):
        time.sleep(_SECONDS_TO_NOTICE_A_DEATH)


def _exit_like(worker: int) -> None:
    """End the parent as worker 0 has ended, since the launcher sees only the parent's status."""
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    if code < 0:
        ctypes.CDLL(None).signal(-code, None)  # Python sets handlers only in the main thread
        os.kill(os.getpid(), -code)
    os._exit(code)
