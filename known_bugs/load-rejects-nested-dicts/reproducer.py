"""load_state_dict rejects a nested dict that save_state_dict accepts. Run on 1 rank."""

import tempfile

import paddle
import paddle.distributed as dist

state = {"model": {"w": paddle.zeros([2])}}
with tempfile.TemporaryDirectory() as path:
    dist.save_state_dict({"model": {"w": paddle.ones([2])}}, path)
    dist.load_state_dict(state, path)  # ValueError: The value of state_dict should be a Tensor

assert state["model"]["w"].tolist() == [1, 1]
