"""What `paddle.distributed.launch` runs for each rank: a fork server for that rank."""

import os
import socket
import sys
from typing import NoReturn

from ampcheck.launch.channel import Channel
from ampcheck.launch.processes import is_same_user
from ampcheck.launch.server import serve


def main(address: str) -> NoReturn:
    launcher = Channel(socket.socket(socket.AF_UNIX))
    if launcher.socket.connect_ex(f"\0{address}") or not is_same_user(launcher.socket):
        sys.exit("the launcher has exited")
    launcher.send("rank", int(os.environ["PADDLE_TRAINER_ID"]))
    serve(launcher)
