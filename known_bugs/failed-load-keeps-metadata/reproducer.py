"""A load after a failed one reads the wrong metadata. Run on 1 rank."""

import contextlib
import os
import tempfile

import paddle
import paddle.distributed as dist

with tempfile.TemporaryDirectory() as damaged, tempfile.TemporaryDirectory() as intact:
    dist.save_state_dict({"w": paddle.ones([1])}, damaged)
    os.remove(f"{damaged}/0_0.distcp")
    dist.save_state_dict({"w": paddle.ones([1])}, intact, safetensors=True)
    with contextlib.suppress(Exception):
        dist.load_state_dict({"w": paddle.zeros([1])}, damaged)
    dist.load_state_dict({"w": paddle.zeros([1])}, intact, safetensors=True)  # AssertionError
