"""Clipping an fp16 gradient whose norm is above 256 makes it zero. Run on 1 rank."""

import paddle

parameter = paddle.create_parameter([4], "float16")
gradient = paddle.full([4], 200.0, "float16")  # its norm is 400, and 400 ** 2 > 65504

[(_, clipped)] = paddle.nn.ClipGradByGlobalNorm(1.0)([(parameter, gradient)])

norm = clipped.astype("float32").norm().item()
assert abs(norm - 1) < 0.01, f"the clipped norm is {norm}, not 1"
