"""Runs on three ranks: one static program that uses several rings, and sends between two ranks."""

import numpy as np
import paddle
from paddle.distributed.auto_parallel.static.process_group import new_process_group

DTYPES = ("float32", "float16", "bfloat16", "int32")


def run(_):
    rank = paddle.distributed.get_rank()
    groups = [new_process_group(ranks) for ranks in ([0, 1], [1, 2], [2, 0])]
    for group in groups:
        group.instantiate()
    paddle.enable_static()
    paddle.set_flags({"FLAGS_new_executor_sequential_run": 1})
    program, outputs = paddle.static.Program(), {}
    with paddle.static.program_guard(program):
        x = paddle.static.data("x", [2, 3], "float32")
        for group in (group for group in groups if rank in group.ranks):
            outputs[f"sum {group.ranks}"] = paddle._C_ops.all_reduce(x, group.id, 0)
        for dtype in DTYPES:  # in this ring, rank 2 is peer 0 and rank 0 is peer 1
            if rank == 2:
                paddle._C_ops.send_v2(x.astype(dtype), groups[2].id, 1, True, False)
            elif rank == 0:
                kind = getattr(paddle, dtype)
                message = paddle._C_ops.recv_v2([2, 3], kind, 0, groups[2].id, True, False)
                outputs[dtype] = message.astype("float32")
    feed = {"x": np.arange(6, dtype="float32").reshape(2, 3) + 10**rank}
    values = paddle.static.Executor().run(program, feed, list(outputs.values()))
    return dict(zip(outputs, values, strict=True))
