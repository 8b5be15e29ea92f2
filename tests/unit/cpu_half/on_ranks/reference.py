"""Each fused op and its gradients, beside the same formula in Paddle's plain fp32 ops."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _C_ops
from probing import HALVES, Probes, array, dtype_of, normal, tensor

probes = Probes()


def both(fused, plain, shapes, dtype):
    values = [array(tensor(normal(shape, seed), dtype)) for seed, shape in enumerate(shapes)]
    results = []
    for function, its_dtype in ((fused, dtype), (plain, "float32")):
        inputs = [tensor(value, its_dtype, needs_grad=True) for value in values]
        output = function(*inputs)
        output.backward(tensor(np.round(normal(output.shape, 9), 0), its_dtype))
        results.append([output, *(each.grad for each in inputs)])
    return [
        [dtype_of(ours), array(ours), array(wanted)] for ours, wanted in zip(*results, strict=True)
    ]


def flash(q, k, v, causal=True):
    return _C_ops.flash_attn(q, k, v, None, None, 0.0, causal, False, False, "")


@probes.add(HALVES, (True, False))
def attention(dtype, causal):
    def plain(q, k, v):
        k, v = (x.repeat_interleave(2, axis=2) for x in (k, v))
        future = paddle.triu(paddle.full([5, 5], -1e9 * causal), 1)
        weights = F.softmax(paddle.einsum("bihd,bjhd->bhij", q, k) / 8**0.5 + future)
        return paddle.einsum("bhij,bjhd->bihd", weights, v)

    shapes = [(2, 5, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8)]
    return both(lambda *qkv: flash(*qkv, causal)[0], plain, shapes, dtype)


@probes.add(HALVES, (True, False))
def rotation(dtype, neox):
    sin, cos = (np.round(normal((1, 5, 1, 4), seed) * 4) / 4 for seed in (5, 6))

    def fused(q):
        tables = tensor(sin, dtype), tensor(cos, dtype)
        rotate = paddle.incubate.nn.functional.fused_rotary_position_embedding
        return rotate(q, None, None, *tables, use_neox_rotary_style=neox)[0]

    def plain(q):
        a, b, c, d = q.split(4, axis=-1)
        turned = paddle.concat([-b, a, -d, c] if neox else [-c, -d, a, b], axis=-1)
        return q * tensor(cos, "float32") + turned * tensor(sin, "float32")

    return both(fused, plain, [(2, 5, 3, 4)], dtype)


@probes.add(HALVES)
def rms_norm(dtype):
    def plain(x, weight):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3) * weight

    return both(lambda x, w: F.rms_norm(x, [6], w, 1e-3)[0], plain, [(2, 3, 6), (6,)], dtype)


@probes.add(HALVES, (False, True))
def fused_linear(dtype, is_transposed):
    def fused(x, weight, bias):
        return paddle.incubate.nn.functional.fused_linear(x, weight, bias, is_transposed)

    def plain(x, weight, bias):
        return paddle.matmul(x, weight, transpose_y=is_transposed) + bias

    return both(fused, plain, [(2, 3, 4), (5, 4) if is_transposed else (4, 5), (5,)], dtype)


@probes.add(HALVES)
def linear_grad_add(dtype):
    x, given = tensor(normal((2, 3, 4)), dtype), tensor(normal((2, 3, 5), 1), dtype)
    sums = [tensor(np.ones(shape), "float32") for shape in ((4, 5), (5,))]
    results = _C_ops.fused_linear_param_grad_add(x, given, *sums, True, True)
    x, given = array(x).reshape(6, 4), array(given).reshape(6, 5)
    wanted = [1 + x.T @ given, 1 + given.sum(0)]
    return [[dtype_of(a), array(a), b] for a, b in zip([*results, *sums], wanted * 2, strict=True)]


@probes.add(("float16", "float32"), (8, 4))
def log_sums(dtype, width):
    sums = flash(*[tensor(np.zeros((1, 3, 2, width)), dtype)] * 3)[2]
    return dtype_of(sums), array(sums)
