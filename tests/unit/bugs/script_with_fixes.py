"""What a rank runs: a reproducer, in a Paddle with or without fixes."""

import runpy

import paddle

from ampcheck import cpu_half
from ampcheck.patches import patching


def run(payload):
    patching.install(patching.compiled(payload["fixes"]))
    if paddle.get_device() == "cpu":
        cpu_half.emulate_gpu()  # as `ampcheck launch` does
    runpy.run_path(payload["script"], run_name="__main__")
