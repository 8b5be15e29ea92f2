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
    "embedding": (lambda w: F.embedding(tensor(REPEATED.reshape(8, 8), "int64"), w), (8, 8)),
    "index_select": (lambda x: x.index_select(tensor(REPEATED, "int64"), -1), (64, 64)),
}


@probes.add(OPS)
def both_ways(name):
    """The output and the gradients, as one vector."""
    function, *shapes = OPS[name]
    inputs = [tensor(normal(shape, seed), "float32", True) for seed, shape in enumerate(shapes)]
    output = function(*inputs)
    output.backward(tensor(normal(output.shape, 9), "float32"))
    return np.concatenate([array(x).ravel() for x in (output, *(x.grad for x in inputs))])


@probes.add(["matmul", "conv", "embedding", "index_select"], ["0", "1"])
def repeats(name, is_deterministic):
    flags = ("FLAGS_cudnn_deterministic", "FLAGS_embedding_deterministic")
    os.environ.update(dict.fromkeys(flags, is_deterministic))
    return bool((both_ways(name) == both_ways(name)).all())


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
