"""A load without unique_id raises if the folder has two versions. Run on 2 ranks."""

import shutil
import tempfile

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
mesh, paths = dist.ProcessMesh([0, 1], ["x"]), []
dist.all_gather_object(paths, tempfile.mkdtemp() if dist.get_rank() == 0 else None)


def state(value):
    return {"w": dist.shard_tensor(paddle.full([2], value), mesh, [dist.Shard(0)])}


try:
    for version in (3, 5):
        dist.save_state_dict(state(version), paths[0], unique_id=version)
        dist.barrier()
    dist.load_state_dict(loaded := state(0), paths[0])
finally:
    dist.barrier()
    shutil.rmtree(paths[0], ignore_errors=True)
assert loaded["w"]._local_value().item() == 5
