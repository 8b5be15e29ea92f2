"""The global-norm clip raises in the old static graph. Run on 1 rank."""

import paddle

with paddle.pir_utils.OldIrGuard(), paddle.static.program_guard(paddle.static.Program()):
    loss = paddle.mean(paddle.static.create_parameter([1], "float32"))
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    paddle.optimizer.SGD(grad_clip=clip).minimize(loss)  # TypeError
