"""What a rank runs: a reproducer, in a Paddle with or without fixes."""

import runpy

from ampcheck.patches import patching


def run(payload):
    patching.install(patching.compiled(payload["fixes"]))
    runpy.run_path(payload["script"], run_name="__main__")
