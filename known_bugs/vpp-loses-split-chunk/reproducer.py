"""VPP finds no chunk for the gradient of a concat that feeds a split's gradient. Run on 1 rank."""

import paddle
from paddle.distributed.passes.pass_utils import infer_chunk_id

paddle.enable_static()
x = paddle.static.data("x", [2, 4])
x.stop_gradient = False
left, right = x.split(2, axis=1)
paddle.static.gradients(paddle.concat([left, right], axis=0).sum(), [x])

ops = paddle.static.default_main_program().global_block().ops
for op in ops:
    if op.name().startswith("pd_op."):  # the earlier passes leave the builtin ops without a chunk
        op.set_int_attr("chunk_id", 1)
found = [
    infer_chunk_id(at, ops, False) for at, op in enumerate(ops) if op.name() == "builtin.split"
]
assert set(found) == {1}, f"the splits are in the chunks {found}, and -1 makes the pass raise"
