"""multi_group_broadcast raises with one worker group. Run on 2 ranks."""

import tempfile

import paddle
import paddle.distributed as dist

mesh, rows = dist.ProcessMesh([0, 1], ["dp"]), paddle.ones([2, 2])
options = {"comm_method": "multi_group_broadcast", "worker_groups": [dist.new_group([0, 1])]}
with tempfile.TemporaryDirectory() as folder:
    dist.save_state_dict({"w": dist.shard_tensor(rows, mesh, [dist.Shard(0)])}, folder)
    state = {"w": dist.shard_tensor(rows, mesh, [dist.Shard(1)])}
    dist.load_state_dict(state, folder, **options)  # KeyError
