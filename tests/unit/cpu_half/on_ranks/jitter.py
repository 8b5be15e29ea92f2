import gc
import os

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from probing import Probes, array, normal, tensor

from ampcheck.paddle_internals.process import host_memory

probes = Probes()
IMAGE = (8, 8, 6, 6)
REPEATED = np.arange(64) % 3
HEADS = (8, 32, 4, 16)


def rows(*shape):
    return tensor(np.resize(REPEATED, shape), "int64")


def batch_norm(x, weight, bias, **options):
    """The output and the running statistics, which the kernel updates in place."""
    mean, variance = (tensor(np.arange(weight.shape[0]) + 1.0, "float32") for _ in range(2))
    output = F.batch_norm(x, mean, variance, weight, bias, **options)
    return paddle.concat([output.flatten(), mean, variance])


def flash(q, k, v):
    """In fp16 another order changes few results, so there are many."""
    halves = (x.astype("float16") for x in (q, k, v))
    return paddle._C_ops.flash_attn(*halves, None, None, 0.0, True, False, False, "")[0].float()


OPS = {
    "matmul": (lambda x, y: paddle.matmul(x, y, transpose_y=True), (2, 40, 40), (24, 40)),
    "linear": (F.linear, (2, 24, 40), (40, 24), (24,)),
    "sum": (lambda x: x.sum([0, 2]), (20, 8, 40)),
    "mean": (lambda x: x.mean(0), (40, 40)),
    "add": (paddle.add, (40, 40), (40,)),
    "softmax": (F.softmax, (40, 40)),
    "conv": (lambda x, w: F.conv2d(x, w, stride=2), IMAGE, (6, 8, 3, 3)),
    "conv_grouped": (lambda x, w: F.conv2d(x, w, groups=2), IMAGE, (6, 4, 3, 3)),
    "conv_nhwc": (lambda x, w: F.conv2d(x, w, data_format="NHWC"), IMAGE, (8, 6, 3, 3)),
    "conv_transpose": (lambda x, w: F.conv2d_transpose(x, w, groups=2), IMAGE, (8, 8, 3, 3)),
    "embedding": (lambda w: F.embedding(rows(8, 8), w), (8, 8)),
    "index_select": (lambda x: x.index_select(rows(64), -1), (64, 64)),
    "index_add": (lambda x, y: x.index_add(rows(64), 1, y), (64, 64), (64, 64)),
    "gather": (lambda x: paddle.gather(x, rows(64), 1), (64, 64)),
    "gather_nd": (lambda x: paddle.gather_nd(x, rows(32, 2, 2)), (4, 4, 32)),
    "row_picks": (lambda x: paddle.index_sample(x, rows(32, 32)), (32, 32)),
    "take_along_axis": (lambda x: x.take_along_axis(rows(32, 32), -1), (32, 32)),
    "put_along_axis": (lambda x, y: x.put_along_axis(rows(32, 32), y, 0, "add"), *[(32, 32)] * 2),
    "scatter": (lambda x, y: paddle.scatter(x, rows(64), y, False), (64, 64), (64, 64)),
    "scatter_nd_add": (lambda x, y: paddle.scatter_nd_add(x, rows(64, 1), y), (4, 64), (64, 64)),
    "cross_entropy": (lambda x: F.cross_entropy(x, rows(40), reduction="none"), (40, 40)),
    "layer_norm": (lambda x, w: F.layer_norm(x, [6, 6], w, w), IMAGE, (36,)),
    "batch_norm": (lambda *x: batch_norm(*x, training=True), IMAGE, (8,), (8,)),
    "batch_norm_frozen": (lambda *x: batch_norm(*x, data_format="NHWC"), IMAGE, (6,), (6,)),
    "group_norm": (lambda x, w: F.group_norm(x, 2, weight=w, bias=w), IMAGE, (8,)),
    "instance_norm": (lambda x, w: F.instance_norm(x, weight=w, bias=w), IMAGE, (8,)),
    "rms_norm": (lambda x, w: paddle._C_ops.fused_rms_norm_ext(x, w, 1e-3)[0], (40, 40), (40,)),
    "fused_linear": (paddle.incubate.nn.functional.fused_linear, (24, 40), (40, 24), (24,)),
    "flash": (flash, HEADS, HEADS, HEADS),
}


@probes.add(OPS)
def both_ways(name):
    """The output and the gradients, as one vector."""
    function, *shapes = OPS[name]
    inputs = [tensor(normal(shape, seed), "float32", True) for seed, shape in enumerate(shapes)]
    output = function(*inputs)
    output.backward(tensor(normal(output.shape, 9), "float32"))
    return np.concatenate([array(x).ravel() for x in (output, *(x.grad for x in inputs))])


@probes.add(["matmul", "conv", "embedding", "index_select", "gather", "flash"], ["0", "1"])
def repeats(name, is_deterministic):
    flags = ("FLAGS_cudnn_deterministic", "FLAGS_embedding_deterministic")
    os.environ.update(dict.fromkeys(flags, is_deterministic))
    return bool((both_ways(name) == both_ways(name)).all())


@probes.add()
def static_gather():
    """A static graph passes the axis as a tensor."""

    @paddle.jit.to_static(full_graph=True, backend=None)
    def gather(x, indices):
        return paddle.gather(x, indices, 1)

    x = tensor(normal((64, 64)), "float32", True)
    gather(x, rows(64)).backward(tensor(normal((64, 64), 9), "float32"))
    return array(x.grad)


@probes.add()
def all_reduce():
    dist.all_reduce(x := tensor(normal(300, dist.get_rank()), "float32"))
    return array(x)


@probes.add()
def random_numbers():
    draws = [(paddle.seed(5).initial_seed(), paddle.rand([4]).tolist()) for _ in range(2)]
    assert draws[0] == draws[1]
    return draws[0]


@probes.add()
def memory():
    """The bytes of one number, and a tiny Linear's peak."""
    gc.collect()
    before = host_memory("current_value")
    x = paddle.ones([1, 1])
    held = host_memory("current_value") - before
    host_memory("reset_peak_value")
    F.linear(x, x, x[0])
    return held, host_memory("peak_value") - before
