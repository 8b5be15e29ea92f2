"""A tensor that two AOA statements read is loaded once. Run on 1 rank."""

import tempfile

import paddle
import paddle.distributed as dist

state = dist.build_sharded_state_dict({"b": paddle.zeros([1]), "c": paddle.zeros([1])})
with tempfile.TemporaryDirectory() as folder:
    dist.save_state_dict(dist.build_sharded_state_dict({"a": paddle.ones([1])}), folder)
    dist.load_state_dict(state, folder, aoa_config={"aoa_statements": ["a -> b", "a -> c"]})
loaded = [part.local_tensor.item() for part in state.values()]
assert loaded == [1, 1], loaded
