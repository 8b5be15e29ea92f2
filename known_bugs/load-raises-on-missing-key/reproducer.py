"""A key that the checkpoint lacks raises KeyError. Run on 1 rank."""

import tempfile

import paddle
import paddle.distributed as dist

with tempfile.TemporaryDirectory() as folder:
    dist.save_state_dict({"body": paddle.ones([1])}, folder)
    state = {"body": paddle.zeros([1]), "head": paddle.zeros([1])}
    dist.load_state_dict(state, folder)  # KeyError: 'head'
