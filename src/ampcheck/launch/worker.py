"""What `paddle.distributed.launch` starts for each rank: a server of that one rank."""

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
        sys.exit("the launcher has gone")
    launcher.send("here", int(os.environ["PADDLE_TRAINER_ID"]))
    serve(launcher)
