"""collect_operator_stats does not count a distributed matmul. Run on 2 ranks."""

import contextlib
import io

import paddle
import paddle.distributed as dist

x = dist.shard_tensor(paddle.ones([2, 2]), dist.ProcessMesh([0, 1], ["dp"]), [dist.Replicate()])
printed = io.StringIO()
with contextlib.redirect_stdout(printed), paddle.amp.debugging.collect_operator_stats():
    paddle.matmul(x, x)

assert "matmul" in printed.getvalue(), printed.getvalue()
