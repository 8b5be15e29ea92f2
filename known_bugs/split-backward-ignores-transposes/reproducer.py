"""Split backward computes the gradient of x @ w.T as that of x @ w. Run on 1 rank."""

import numpy as np
import paddle
from paddle.distributed.passes.pass_utils import _pir_split_matmul_grad_to_matmul

paddle.enable_static()
x, w = (paddle.static.data(name, shape) for name, shape in (("x", [1, 1, 2]), ("w", [2, 2])))
x.stop_gradient = w.stop_gradient = False
x_grad, _ = paddle.static.gradients(paddle.matmul(x, w, transpose_y=True).sum(), [x, w])
result = paddle.assign(x_grad)

block = paddle.static.default_main_program().global_block()
names = [op.name() for op in block.ops]
_pir_split_matmul_grad_to_matmul(block, names.index("pd_op.matmul_grad"))  # as the VPP pass does

feed = {"x": np.ones((1, 1, 2), "float32"), "w": np.array([[1, 2], [3, 4]], "float32")}
found = paddle.static.Executor().run(feed=feed, fetch_list=[result])[0].ravel().tolist()
assert found == [4, 6], f"the input's gradient is {found}, not [4, 6]"
