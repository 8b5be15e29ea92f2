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


class PaddleLauncher(Launcher):
    kind = "paddle"

    def __init__(self, gpus: Sequence[Gpu], nodes: Nodes | None = None) -> None:
        super().__init__(gpus)
        self._nodes = nodes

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
        with contextlib.ExitStack() as stack:
            # Two launchers of one job on one machine must not wait for each other's cores.
            room = self._room_for(job, ranks, limits.FRESH_RANK_BYTES, share_cores=not peers)
            wanted = stack.enter_context(room)
            inherited = _environment_of_launch(wanted, ranks)
            # Paddle picks a port seconds before rank 0 opens it. Ours cannot be taken meanwhile.
            wanted["PADDLE_MASTER"] = meeting.store
            order = self._order(job, inherited, wanted, meeting.is_on_loopback)

            door, address = socket.socket(socket.AF_UNIX), f"ampcheck-{uuid.uuid4().hex}"
            stack.enter_context(door).bind(f"\0{address}")
            door.listen(ranks)
            arguments = [*meeting.options, f"--nproc_per_node={ranks}", "--enable_gpu_log=false"]
            arguments += python_command("ampcheck.launch.worker", address)
            launch = Child(
                "paddle.distributed.launch", "ampcheck.launch.keeper", arguments, inherited
            )
            stack.callback(launch.close)

            with contextlib.ExitStack() as workers, Watch(job, peers) as watch:
                for _ in range(ranks):
                    number, worker = _next_worker(launch, door, peers)
                    workers.callback(_dismiss_worker, worker)
                    watch.start(number, worker, order)
                outcome = watch.finish(payload)
            launch.wait_for_end()
        if isinstance(outcome, AmpcheckError):
            raise outcome
        return outcome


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
    """Return once it has ended its rank, so that the rank's GPU is free to lend again."""
    with contextlib.suppress(OSError):
        worker.socket.shutdown(socket.SHUT_WR)
    while worker.receive():
        pass
    worker.close()
