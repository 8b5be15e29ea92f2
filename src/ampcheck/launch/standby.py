"""Ranks that wait for a job with Paddle already imported.

CUDA does not survive a fork, so each rank on a GPU imports Paddle itself, which takes longer than
most jobs. A server therefore starts the next ranks while the present job runs.
"""

import os
import socket
from dataclasses import dataclass
from typing import Any

from ampcheck.launch import rank
from ampcheck.launch.channel import Channel

# The import reads these, so a rank that waits can serve only a job that has the same.
_READ_ON_IMPORT = (b"CUDA_", b"CUBLAS_", b"NVIDIA_", b"FLAGS_", b"GLOG_", b"GLOO_", b"OMP_")


@dataclass
class Standby:
    """The server's hold on a rank that has a link to it, through which jobs come."""

    link: Channel
    rank: int
    setting: object
    shares: str | None = None
    """Set once it has run a job: only jobs of the same group may follow."""


def setting_of(order: dict[str, Any]) -> object:
    variables = {k: v for k, v in order["environment"].items() if k.startswith(_READ_ON_IMPORT)}
    return order["device"], order["loopback_only"], variables


def wait_for_jobs(descriptor: int, like: dict[str, Any]) -> None:
    """The life of a rank that is started ahead of a job much like this one."""
    server = Channel(socket.socket(fileno=descriptor))
    early_output = os.memfd_create("output before the job")
    rank.write_output_to(early_output)
    rank.prepare_ahead(like)
    while message := server.receive():
        order, channel, output = message[1], server.files.popleft(), server.files.popleft()
        os.write(output, os.pread(early_output, 1 << 15, 0))
        os.ftruncate(early_output, 0)
        if not (rank.live(channel, output, order) and order["shares"] is not None):
            return
        rank.write_output_to(early_output)
        os.lseek(early_output, 0, os.SEEK_SET)
        rank.free_memory(order["device"])
        server.send("free")
