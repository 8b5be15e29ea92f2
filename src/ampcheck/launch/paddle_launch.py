"""The launcher that goes through `python -m paddle.distributed.launch`, as users do."""

import contextlib
import ipaddress
import os
import socket
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ampcheck.errors import AmpcheckError
from ampcheck.launch import limits
from ampcheck.launch.channel import Channel
from ampcheck.launch.child import Child
from ampcheck.launch.gpus import Gpu
from ampcheck.launch.job import Job, Nodes, Unavailable
from ampcheck.launch.launcher import Launcher
from ampcheck.launch.peers import Peers, meet_peers
from ampcheck.launch.processes import is_same_user, python_command, reserved_port
from ampcheck.launch.watch import Watch

_MOST_CREWS = 3  # one for the references, and two for cases


@dataclass(frozen=True)
class _Meeting:
    """Where a job's ranks find one another."""

    local_ranks: int
    store: str
    options: Sequence[str]
    """For `paddle.distributed.launch`."""
    peers: Peers | None = None

    @property
    def is_on_loopback(self) -> bool:
        return ipaddress.ip_address(self.store.partition(":")[0]).is_loopback


class _Crew:
    """One run of `paddle.distributed.launch`, whose workers start a rank each for every job."""

    def __init__(self, meeting: _Meeting, of_ranks: dict[str, str]) -> None:
        ranks = meeting.local_ranks
        self.environment = _environment_of_launch(of_ranks, ranks)
        self.workers: dict[int, Channel] = {}
        self._door, address = socket.socket(socket.AF_UNIX), f"ampcheck-{uuid.uuid4().hex}"
        self._door.bind(f"\0{address}")
        self._door.listen(ranks)
        arguments = [*meeting.options, f"--nproc_per_node={ranks}", "--enable_gpu_log=false"]
        arguments += python_command("ampcheck.launch.worker", address)
        self._launch = Child(
            "paddle.distributed.launch", "ampcheck.launch.keeper", arguments, self.environment
        )

    def gather(self, meeting: _Meeting) -> None:
        while len(self.workers) < meeting.local_ranks:
            number, worker = _next_worker(self._launch, self._door, meeting.peers)
            self.workers[number] = worker
        self._door.close()

    @property
    def is_whole(self) -> bool:
        for worker in self.workers.values():
            worker.send("ping")
        return all(worker.receive() for worker in self.workers.values())

    def close(self) -> None:
        """Return once the ranks have ended, so that their GPUs are free to lend again."""
        self._door.close()
        for worker in self.workers.values():
            _dismiss_worker(worker)
        self._launch.close()


class PaddleLauncher(Launcher):
    kind = "paddle"

    def __init__(
        self, gpus: Sequence[Gpu], nodes: Nodes | None = None, preload: Sequence[str] = ()
    ) -> None:
        super().__init__(gpus, preload)
        self._nodes = nodes
        self._crews: dict[int, _Crew] = {}  # by the number of ranks, the last used last

    def close(self) -> None:
        while self._crews:
            self._crews.popitem()[1].close()

    def _run(self, job: Job, payload: bytes) -> list[Any]:
        nodes = self._nodes
        if nodes is None or job.ranks == 1:  # each machine computes its own baseline
            with reserved_port() as port:
                meeting = _Meeting(job.ranks, f"127.0.0.1:{port}", ["--host=127.0.0.1"])
                return self._launch(job, payload, meeting)
        if job.ranks % nodes.nnodes:
            raise Unavailable(f"{job.ranks} ranks do not divide among {nodes.nnodes} machines")
        with meet_peers(nodes, job) as peers:
            options = [
                f"--nnodes={nodes.nnodes}",
                f"--rank={nodes.rank}",
                f"--master={peers.master_host}:{peers.launch_port}",
                f"--host={peers.own_host}",
            ]
            store = f"{peers.master_host}:{peers.store_port}"
            meeting = _Meeting(job.ranks // nodes.nnodes, store, options, peers)
            return peers.gather(self._launch(job, payload, meeting))

    def _launch(self, job: Job, payload: bytes, meeting: _Meeting) -> list[Any]:
        ranks, peers = meeting.local_ranks, meeting.peers
        stays = self._expects_many_jobs and not peers
        # Two launchers of one job on one machine must not wait for each other's cores.
        with self._room_for(job, ranks, limits.FRESH_RANK_BYTES, share_cores=not peers) as wanted:
            crew = (self._kept_crew(ranks) if stays else None) or _Crew(meeting, wanted)
            # Paddle picks a port seconds before rank 0 opens it. Ours cannot be taken meanwhile.
            wanted["PADDLE_MASTER"] = meeting.store
            order = self._order(job, crew.environment, wanted, meeting.is_on_loopback, stays)
            with contextlib.ExitStack() as ending:
                ending.callback(crew.close)
                crew.gather(meeting)
                with Watch(job, peers) as watch:
                    for number, worker in crew.workers.items():
                        watch.start(number, worker, order)
                    outcome = watch.finish(payload)
                if stays:
                    self._crews[ranks] = crew
                    ending.pop_all()
        if isinstance(outcome, AmpcheckError):
            raise outcome
        return outcome

    def _kept_crew(self, ranks: int) -> _Crew | None:
        crew = self._crews.pop(ranks, None)
        while len(self._crews) >= _MOST_CREWS:
            self._crews.pop(next(iter(self._crews))).close()
        if crew and not crew.is_whole:
            crew.close()
            return None
        return crew


def _environment_of_launch(of_ranks: dict[str, str], ranks: int) -> dict[str, str]:
    # Its machines meet over HTTP, which it would send to a proxy. The ranks get these back.
    variables = {k: v for k, v in of_ranks.items() if not k.lower().endswith("_proxy")}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if not variables["CUDA_VISIBLE_DEVICES"]:  # it wants an entry for each rank, even to hide all
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(["-1"] * ranks)
    return variables


def _next_worker(launch: Child, door: socket.socket, peers: Peers | None) -> tuple[int, Channel]:
    while True:
        ready = launch.wait_for(door, *(peers.open_channels() if peers else ()))
        if peers and isinstance(ready, Channel):
            peers.hear(ready)
            if peers.failure:
                raise peers.failure
            continue
        worker = Channel(door.accept()[0])
        if is_same_user(worker.socket) and (greeting := worker.receive()):
            return greeting[1], worker
        worker.close()


def _dismiss_worker(worker: Channel) -> None:
    with contextlib.suppress(OSError):
        worker.socket.shutdown(socket.SHUT_WR)
    while worker.receive():
        pass
    worker.close()
