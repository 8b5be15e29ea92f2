"""A second load from one folder ignores unique_id. Run on 1 rank."""

import tempfile

import paddle
import paddle.distributed as dist

with tempfile.TemporaryDirectory() as folder:
    for version in (3, 5):
        dist.save_state_dict({"w": paddle.full([1], version)}, folder, unique_id=version)
    for version in (3, 5):
        state = {"w": paddle.zeros([1])}
        dist.load_state_dict(state, folder, unique_id=version)
        assert state["w"].item() == version, f"version {version} loads {state['w'].item()}"
