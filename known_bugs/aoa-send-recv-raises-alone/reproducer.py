"""An AOA cast raises with send_recv. Run on 1 rank."""

import tempfile

import paddle
import paddle.distributed as dist

state = dist.build_sharded_state_dict({"b": paddle.zeros([2], "float16")})
config = {"aoa_statements": ["a -> b, dtype='float16'"]}
with tempfile.TemporaryDirectory() as folder:
    dist.save_state_dict(dist.build_sharded_state_dict({"a": paddle.ones([2])}), folder)
    dist.load_state_dict(state, folder, aoa_config=config, comm_method="send_recv")  # RuntimeError
