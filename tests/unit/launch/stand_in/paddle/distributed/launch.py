"""Starts workers as Paddle's launcher does: each in a session of its own, told its rank."""

import argparse
import os
import subprocess
import sys

parser = argparse.ArgumentParser()
for name, default in (("nproc_per_node", 1), ("nnodes", 1), ("rank", 0)):
    parser.add_argument(f"--{name}", type=int, default=default)
for name in ("log_dir", "host", "master", "enable_gpu_log"):
    parser.add_argument(f"--{name}")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
if complaint := os.environ.get("STAND_IN_LAUNCH_FAILS"):
    sys.exit(complaint)

workers = []
for local in range(options.nproc_per_node):
    place = {
        "PADDLE_TRAINER_ID": str(options.rank * options.nproc_per_node + local),
        "PADDLE_TRAINERS_NUM": str(options.nnodes * options.nproc_per_node),
        "FLAGS_selected_gpus": str(local),
    }
    workers.append(
        subprocess.Popen(options.command, env=os.environ | place, start_new_session=True)
    )
sys.exit(max(worker.wait() for worker in workers))
