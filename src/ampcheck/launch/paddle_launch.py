"""The launcher that goes through `python -m paddle.distributed.launch`, as users do."""

import contextlib
import ipaddress
import os
import socket
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from ampcheck import codec
from ampcheck.errors import AmpcheckError
from ampcheck.launch import limits
from ampcheck.launch.channel import Channel
from ampcheck.launch.child import Child
from ampcheck.launch.gpus import Gpu
from ampcheck.launch.job import Job, Nodes, Unavailable
from ampcheck.launch.launcher import Launcher
from ampcheck.launch.peers import Peers, connect_peers
from ampcheck.launch.processes import is_same_user, python_command, reserved_port
from ampcheck.launch.watch import Watch

_MAX_POOLS = 3  # one for the references, and two for cases


@dataclass(frozen=True)
class _Rendezvous:
    """The addresses at which a job's ranks connect to one another."""

    local_ranks: int
    store: str
    options: Sequence[str]
    """Options for `paddle.distributed.launch`."""
    peers: Peers | None = None

    @property
    def is_on_loopback(self) -> bool:
        return ipaddress.ip_address(self.store.partition(":")[0]).is_loopback


class _WorkerPool:
    """One run of `paddle.distributed.launch`. Each worker forks one rank for every job."""

    def __init__(self, rendezvous: _Rendezvous, rank_variables: dict[str, str]) -> None:
        ranks = rendezvous.local_ranks
        self.environment = _launch_environment(rank_variables, ranks)
        self.workers: dict[int, Channel] = {}
        self._listener, address = socket.socket(socket.AF_UNIX), f"ampcheck-{uuid.uuid4().hex}"
        self._listener.bind(f"\0{address}")
        self._listener.listen(ranks)
        arguments = [*rendezvous.options, f"--nproc_per_node={ranks}", "--enable_gpu_log=false"]
        arguments += python_command("ampcheck.launch.worker", address)
        self._launch = Child(
            "paddle.distributed.launch", "ampcheck.launch.supervisor", arguments, self.environment
        )

    def accept_workers(self, rendezvous: _Rendezvous) -> None:
        while len(self.workers) < rendezvous.local_ranks:
            number, worker = _next_worker(self._launch, self._listener, rendezvous.peers)
            self.workers[number] = worker
        self._listener.close()

    @property
    def is_alive(self) -> bool:
        for worker in self.workers.values():
            worker.send("ping")
        return all(worker.receive() for worker in self.workers.values())

    def close(self) -> None:
        """Stop the workers and wait for their ranks, so that their GPUs can be released."""
        self._listener.close()
        for worker in self.workers.values():
            _stop_worker(worker)
        self._launch.close()


class PaddleLauncher(Launcher):
    kind = "paddle"

    def __init__(self, gpus: Sequence[Gpu], nodes: Nodes | None = None) -> None:
        super().__init__(gpus)
        self._nodes = nodes
        self._pools: dict[int, _WorkerPool] = {}  # by number of ranks, least recently used first

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()

    def _run(self, job: Job, payload: bytes) -> list[object]:
        nodes = self._nodes
        if nodes is None or job.ranks == 1:  # each machine computes its own baseline
            with reserved_port() as port:
                rendezvous = _Rendezvous(job.ranks, f"127.0.0.1:{port}", ["--host=127.0.0.1"])
                return self._launch(job, payload, rendezvous)
        if job.ranks % nodes.nnodes:
            raise Unavailable(f"{job.ranks} ranks do not divide among {nodes.nnodes} machines")
        with connect_peers(nodes, job) as peers:
            options = [
                f"--nnodes={nodes.nnodes}",
                f"--rank={nodes.rank}",
                f"--master={peers.master_host}:{peers.launch_port}",
                f"--host={peers.own_host}",
            ]
            store = f"{peers.master_host}:{peers.store_port}"
            rendezvous = _Rendezvous(job.ranks // nodes.nnodes, store, options, peers)
            return peers.gather(self._launch(job, payload, rendezvous))

    def _launch(self, job: Job, payload: bytes, rendezvous: _Rendezvous) -> list[object]:
        ranks, peers = rendezvous.local_ranks, rendezvous.peers
        keeps_pool = self._is_warm and not peers
        # Two launchers of one job on one machine must not wait for each other's cores.
        with self._reserve(job, ranks, limits.FRESH_RANK_BYTES, share_cores=not peers) as variables:
            pool = self._reusable_pool(ranks) if keeps_pool else None
            pool = pool or _WorkerPool(rendezvous, variables)
            # Paddle picks a port seconds before rank 0 opens it, and another process can take it
            # meanwhile. Ours is reserved.
            variables["PADDLE_MASTER"] = rendezvous.store
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(pool.close)
                pool.accept_workers(rendezvous)
                with Watch(job, peers) as watch:
                    for number, worker in pool.workers.items():
                        spec = self._rank_spec(
                            job, number, pool.environment, variables, rendezvous.is_on_loopback
                        )
                        watch.start(worker, spec)
                    outcome = watch.finish(payload)
                if keeps_pool:
                    self._pools[ranks] = pool
                    cleanup.pop_all()
        if isinstance(outcome, AmpcheckError):
            raise outcome
        return outcome

    def _reusable_pool(self, ranks: int) -> _WorkerPool | None:
        pool = self._pools.pop(ranks, None)
        while len(self._pools) >= _MAX_POOLS:
            self._pools.pop(next(iter(self._pools))).close()
        if pool and not pool.is_alive:
            pool.close()
            return None
        return pool


def _launch_environment(rank_variables: dict[str, str], ranks: int) -> dict[str, str]:
    # Paddle's launcher connects machines over HTTP, which must not go through a proxy.
    variables = {k: v for k, v in rank_variables.items() if not k.lower().endswith("_proxy")}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if not variables["CUDA_VISIBLE_DEVICES"]:  # it needs an entry for each rank, even to hide all
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(["-1"] * ranks)
    return variables


def _next_worker(
    launch: Child, listener: socket.socket, peers: Peers | None
) -> tuple[int, Channel]:
    while True:
        ready = launch.wait_for(listener, *(peers.open_channels() if peers else ()))
        if peers and isinstance(ready, Channel):
            peers.read(ready)
            if peers.failure:
                raise peers.failure
            continue
        worker = Channel(listener.accept()[0])
        if is_same_user(worker.socket) and (greeting := worker.receive()):
            return codec.convert(greeting[1], int), worker
        worker.close()


def _stop_worker(worker: Channel) -> None:
    with contextlib.suppress(OSError):
        worker.socket.shutdown(socket.SHUT_WR)
    while worker.receive():
        pass
    worker.close()
