"""A second save to one path, under another layout, loads scrambled. Run on 2 ranks."""

import shutil
import tempfile

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
mesh = dist.ProcessMesh([0, 1], ["x"])
paths = []
dist.all_gather_object(paths, tempfile.mkdtemp() if dist.get_rank() == 0 else None)
values = paddle.arange(16, dtype="float32").reshape([4, 4])

for dim in (0, 1):
    dist.save_state_dict({"w": dist.shard_tensor(values, mesh, [dist.Shard(dim)])}, paths[0])
    dist.barrier()
state = {"w": dist.shard_tensor(paddle.zeros([4, 4]), mesh, [dist.Shard(0)])}
dist.load_state_dict(state, paths[0])

dist.barrier()
if dist.get_rank() == 0:
    shutil.rmtree(paths[0])
loaded = state["w"]._local_value().flatten().tolist()
saved = values.split(2)[dist.get_rank()].flatten().tolist()
assert loaded == saved, f"this rank loaded {loaded}, not {saved}"
