from pathlib import Path

import paddle
import paddle.distributed as dist

from ampcheck.running.op_warnings import noting


def run_scripts(scripts):
    """For each, the name of what it raised."""
    raised = []
    for script in scripts:
        try:
            exec(script, {})
            raised.append(None)
        except Exception as error:
            raised.append(type(error).__name__)
    return raised


def use_ops(file):
    mesh = dist.ProcessMesh([0, 1])
    x = dist.shard_tensor(paddle.ones([4, 6]), mesh, [dist.Shard(0)])
    images = dist.shard_tensor(paddle.ones([2, 2, 3, 3]), mesh, [dist.Shard(0)])
    before = paddle.logsumexp
    with noting(Path(file)):
        x.norm(axis=0)
        paddle.nn.Conv2D(2, 2, 2, groups=2)(images)
        # These are right.
        paddle.logsumexp(x, axis=1), x.mean(), x.cumsum(1), x[1:], x.flatten(), x @ x.T
        paddle.cumsum(paddle.ones([3]), axis=-1), paddle.nn.Conv2D(2, 2, 2)(images)
    with noting(Path(f"{file}-of-var")):
        dist.shard_tensor(paddle.ones([3, 2]), mesh, [dist.Shard(0)]).var(0)
    return paddle.logsumexp is before
