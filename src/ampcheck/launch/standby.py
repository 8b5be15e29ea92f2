"""Standby ranks, which import Paddle before their job arrives.

CUDA does not survive a fork, so each rank on a GPU imports Paddle itself, which takes longer than
most jobs. A server therefore starts the next ranks while the present job runs.
"""

import os
import socket
from dataclasses import dataclass

from ampcheck.launch import rank
from ampcheck.launch.channel import Channel
from ampcheck.launch.messages import RankSpec

# Paddle reads these variables on import, so a standby can serve only a job with the same values.
_READ_ON_IMPORT = (b"CUDA_", b"CUBLAS_", b"NVIDIA_", b"FLAGS_", b"GLOG_", b"GLOO_", b"OMP_")


@dataclass
class Standby:
    """The server's handle on a standby rank, which receives its jobs through `channel`."""

    channel: Channel
    rank: int
    settings: object
    shares: str | None = None
    """The `Job.shares` of its first job. Only jobs with the same key may follow."""


def import_settings(spec: RankSpec) -> object:
    variables = {k: v for k, v in spec["environment"].items() if k.startswith(_READ_ON_IMPORT)}
    return spec["device"], spec["loopback_only"], variables


def wait_for_jobs(descriptor: int, spec: RankSpec) -> None:
    """Run a standby: import Paddle for a job like `spec`, then run jobs from the server."""
    server = Channel(socket.socket(fileno=descriptor))
    early_output = os.memfd_create("output before the job")
    rank.redirect_output(early_output)
    rank.prepare_standby(spec)
    while message := server.receive():
        spec, channel, output = message[1], server.files.popleft(), server.files.popleft()
        os.write(output, os.pread(early_output, 1 << 15, 0))
        os.ftruncate(early_output, 0)
        if not (rank.run_job(channel, output, spec) and spec["shares"] is not None):
            return
        rank.redirect_output(early_output)
        os.lseek(early_output, 0, os.SEEK_SET)
        rank.free_memory(spec["device"])
        server.send("free")
