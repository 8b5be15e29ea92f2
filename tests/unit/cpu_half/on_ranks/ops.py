import numpy as np
import paddle
import paddle.nn.functional as F
from probing import HALVES, Probes, array, dtype_of, normal, tensor

probes = Probes()
MATRIX, IMAGE, VOLUME = (6, 8), (2, 4, 6, 6), (2, 2, 4, 4, 4)


def ids(*values):
    return paddle.to_tensor(np.array(values))


def in_fp32(shape):
    """An input that a GPU keeps in fp32 beside half ones."""
    return {"shape": shape, "dtype": "float32"}


def positive(shape):
    return {"shape": shape, "positive": True}


def batch_norm(x, scale, bias):
    mean, variance = paddle.zeros([4]), paddle.ones([4])
    return F.batch_norm(x, mean, variance, scale, bias, training=True), mean, variance


def dropout(x):
    paddle.seed(3)
    return F.dropout(x, 0.3)


def cross_entropy(logits):
    labels = ids(0, 3, 7, 1, 1, 2).unsqueeze(-1)
    return paddle._C_ops.cross_entropy_with_softmax(logits, labels, False, True, True, -100, -1)[
        ::-1
    ]


# Each is one kernel. Its first result is the one that is differentiated.
OPS = {
    "add": (paddle.add, MATRIX, (8,)),
    "add_n": (lambda *xs: paddle.add_n(list(xs)), MATRIX, MATRIX, MATRIX),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 1), IMAGE),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 2), VOLUME),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 1), IMAGE),
    "batch_norm": (batch_norm, IMAGE, in_fp32((4,)), in_fp32((4,))),
    "bmm": (paddle.bmm, (2, 3, 8), (2, 8, 5)),
    "clip": (lambda x: x.clip(-0.5, 0.5), MATRIX),
    "concat": (lambda *xs: paddle.concat(xs, 1), MATRIX, MATRIX),
    "conv2d": (lambda x, w: F.conv2d(x, w, padding=1), IMAGE, (3, 4, 3, 3)),
    "conv2d_grouped": (lambda x, w: F.conv2d(x, w, groups=2), IMAGE, (4, 2, 3, 3)),
    "conv2d_depthwise": (lambda x, w: F.conv2d(x, w, groups=4), IMAGE, (4, 1, 3, 3)),
    "conv3d": (F.conv3d, VOLUME, (3, 2, 2, 2, 2)),
    "cos": (paddle.cos, MATRIX),
    "cross_entropy": (cross_entropy, MATRIX),
    "cumsum": (lambda x: x.cumsum(1), MATRIX),
    "divide": (paddle.divide, MATRIX, positive(MATRIX)),
    "dropout": (dropout, MATRIX),
    "einsum": (lambda x, y: paddle.einsum("nab,nbc->nac", x, y), (2, 3, 8), (2, 8, 5)),
    "embedding": (lambda w: F.embedding(ids(4, 0, 2), w), MATRIX),
    "exp": (paddle.exp, MATRIX),
    "expand": (lambda x: x.expand([5, 6, 8]), MATRIX),
    "gather": (lambda x: paddle.gather(x, ids(1, 1, 1, 4)), MATRIX),
    "gelu": (F.gelu, MATRIX),
    "gelu_tanh": (lambda x: F.gelu(x, approximate=True), MATRIX),
    "layer_norm": (lambda x, *w: F.layer_norm(x, 8, *w), MATRIX, in_fp32((8,)), in_fp32((8,))),
    "layer_norm_half": (lambda x, *w: F.layer_norm(x, 8, *w), MATRIX, (8,), (8,)),
    "linear": (F.linear, (2, 6, 8), (8, 5), (5,)),
    "log": (paddle.log, positive(MATRIX)),
    "log_softmax": (F.log_softmax, MATRIX),
    "matmul": (lambda x, y: paddle.matmul(x, y, transpose_y=True), (2, 6, 64), (5, 64)),
    "max": (lambda x: x.max(1), MATRIX),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 1), IMAGE),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2), VOLUME),
    "mean": (lambda x: x.mean(-1), (4, 300)),
    "multiply": (paddle.multiply, MATRIX, (8,)),
    "pow": (lambda x: x.pow(2), MATRIX),
    "relu": (F.relu, MATRIX),
    "repeat_interleave": (lambda x: x.repeat_interleave(3, 1), MATRIX),
    "rsqrt": (paddle.rsqrt, positive(MATRIX)),
    "scale": (lambda x: paddle.scale(x, 0.3, 0.1), MATRIX),
    "sigmoid": (F.sigmoid, MATRIX),
    "silu": (F.silu, MATRIX),
    "sin": (paddle.sin, MATRIX),
    "slice": (lambda x: x[:, 2:5], MATRIX),
    "softmax": (F.softmax, MATRIX),
    "sqrt": (paddle.sqrt, positive(MATRIX)),
    "stack": (lambda *xs: paddle.stack(xs), MATRIX, MATRIX),
    "subtract": (paddle.subtract, MATRIX, (8,)),
    "sum": (lambda x: x.sum(1), (4, 300)),
    "swiglu": (paddle._C_ops.swiglu, MATRIX, MATRIX),
    "take_along_axis": (lambda x: x.take_along_axis(ids([0], [3], [3]), 1), (3, 8)),
    "tanh": (paddle.tanh, MATRIX),
    "tile": (lambda x: x.tile([3, 1]), MATRIX),
    "topk": (lambda x: x.topk(2), MATRIX),
    "transpose": (lambda x: x.t(), MATRIX),
    "triu": (paddle.triu, MATRIX),
    "where": (lambda x, y: paddle.where(x > 0, x, y), MATRIX, MATRIX),
}


def make_input(description, half, seed):
    description = description if isinstance(description, dict) else {"shape": description}
    values = normal(description["shape"], seed)
    values = abs(values) + 0.5 if description.get("positive") else values
    return tensor(values, description.get("dtype", half), needs_grad=True)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


@probes.add(OPS, HALVES)
def both_ways(name, half):
    """Results and gradients in half, and the same from the fp32 kernels on the same values."""
    function, *descriptions = OPS[name]
    inputs = [make_input(each, half, seed) for seed, each in enumerate(descriptions)]
    wide_inputs = [tensor(array(x), "float32", needs_grad=True) for x in inputs]
    results, wide_results = as_list(function(*inputs)), as_list(function(*wide_inputs))
    forward = [
        (dtype_of(a), array(a), array(b)) for a, b in zip(results, wide_results, strict=True)
    ]
    for result, wide in zip(results, wide_results, strict=True):
        if name not in ("slice", "transpose"):  # views of their input
            wide.get_tensor().set(array(result), paddle.CPUPlace())  # backward reads it rounded
    upstream = tensor(normal(results[0].shape, 9), dtype_of(results[0]))
    results[0].backward(upstream)
    wide_results[0].backward(upstream.astype("float32"))
    backward = [
        (dtype_of(x), dtype_of(x.grad), array(x.grad), array(wide.grad))
        for x, wide in zip(inputs, wide_inputs, strict=True)
    ]
    return forward, backward


@probes.add(HALVES)
def cross_entropy_layer(half):
    logits = tensor(normal(MATRIX), half, needs_grad=True)
    F.cross_entropy(logits, ids(0, 3, 7, 1, 1, 2)).backward()
    return array(logits), dtype_of(logits.grad), array(logits.grad)


@probes.add(["matmul", "linear", "conv2d"], HALVES, ["float32", "other"])
def mixed(name, half, second):
    function, first, *rest = OPS[name]
    second = HALVES[half == "float16"] if second == "other" else second
    function(tensor(normal(first), half), *(tensor(normal(shape), second) for shape in rest))


MIXED = {
    "prelu": lambda x, y: F.prelu(x, y[0, :1]),
    "lerp": lambda x, y: paddle.lerp(x, y, x),
    "scatter": lambda x, y: paddle.scatter(x, ids(0, 1, 2, 3, 4, 5), y),
    "relu_grad": paddle._C_ops.relu_grad,
}


@probes.add(MIXED, HALVES)
def mixed_elsewhere(name, half):
    """An op's inputs in half and in fp32, in both orders. Return the errors."""
    errors, inputs = [], [tensor(normal(MATRIX), dtype) for dtype in (half, "float32")]
    for x, y in (inputs, inputs[::-1]):
        try:
            MIXED[name](x, y)
        except (RuntimeError, ValueError) as error:
            errors.append(str(error))
    return errors


@probes.add([*HALVES, "float32"], [0, -1])
def spoilt_logits(dtype, axis):
    """Rows: healthy, a NaN, an infinity, all masked, one masked, and a NaN that is ignored."""
    rows = normal((6, 16))
    rows[1, 3], rows[2, 9], rows[3], rows[4, 2], rows[5, 0] = (
        np.nan,
        np.inf,
        -np.inf,
        -np.inf,
        np.nan,
    )
    logits = tensor(rows if axis else rows.T, dtype, needs_grad=True)
    labels = ids(1, 1, 1, 1, 1, -100).unsqueeze(axis)
    loss = F.cross_entropy(logits, labels, reduction="none", axis=axis)
    loss.sum().backward()
    by_row = [
        array(each) if axis else array(each).T for each in (F.softmax(logits, axis), logits.grad)
    ]
    return array(loss).ravel(), *by_row


@probes.add([0, -1], ["hard", "soft"])
def distant_logits(axis, labels):
    """Returns the loss, the softmax and its logarithm, by row."""

    def placed(rows):
        return tensor(rows if axis else np.transpose(rows), "float32")

    logits = placed([[0, 300, 300], [1, 2, 3], [-80, 0, -np.inf]])
    hard, soft = ids(0, 0, 0).unsqueeze(axis), placed([[0.5, 0.5, 0]] * 3)
    loss = F.softmax_with_cross_entropy(
        logits, soft if labels == "soft" else hard, labels == "soft", axis=axis
    )
    results = [array(function(logits, axis)) for function in (F.softmax, F.log_softmax)]
    return array(loss).ravel(), *(result if axis else result.T for result in results)


@probes.add([(3, 4), (3, 4, 2, 2), (10240, 4)])
def running_variance(shape):
    norm, x = paddle.nn.BatchNorm(4, momentum=0.25), normal(shape)
    norm(tensor(x, "float32"))
    norm.eval()
    norm(tensor(x, "float32"))
    return np.moveaxis(x, 1, -1).reshape(-1, 4), array(norm._variance)


@probes.add(HALVES, ["plain", "auto_cast"])
def without_kernel(half, mode):
    with paddle.amp.auto_cast(mode == "auto_cast", dtype=half, level="O2"):
        x = tensor(normal(MATRIX), half)
        return [dtype_of(y) for y in (x.amax(), x.expand_as(x), x.max())]


@probes.add(HALVES)
def squared_l2_norm(half):
    inputs = [tensor(values, half) for values in (normal(999), np.full(999, 1e-4), [300.0])]
    return [(array(x), array(paddle._C_ops.squared_l2_norm(x))) for x in inputs]


@probes.add(HALVES)
def repeated_token(half):
    table = tensor(normal((3, 8)), half, needs_grad=True)
    upstream = tensor(normal((201, 8)), half)
    F.embedding(ids(*[1] * 200, 2), table, padding_idx=2).backward(upstream)
    return array(upstream), array(table.grad)


@probes.add(HALVES)
def accumulated(half):
    x, parts = tensor(normal(64), half, True), [tensor(normal(64, seed), half) for seed in (1, 2)]
    for part in parts:
        (x * part).sum().backward()
    master = tensor(normal(64, 3), "float32")
    return [*map(array, parts)], array(x.grad), array(master), array(master.add_(parts[0]))


@probes.add(HALVES)
def in_place(half):
    x = tensor(normal(MATRIX), half)
    before, address = array(x), x.data_ptr()
    x[:, 2:4].scale_(2)
    x.fill_diagonal_tensor_(paddle.full([6], 7, half))
    return before, array(x), x.data_ptr() == address


@probes.add(HALVES)
def empty(half):
    x = tensor(np.zeros((0, 8)), half, needs_grad=True)
    y = F.relu(paddle.matmul(x, tensor(normal((8, 3)), half)))
    y.sum().backward()
    return [(dtype_of(each), list(each.shape)) for each in (y, x.grad)]


@probes.add(HALVES)
def statistics(half):
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})
    paddle.base.core.clear_low_precision_op_list()
    with paddle.amp.auto_cast(dtype=half):
        F.softmax(paddle.matmul(paddle.ones([2, 2]), paddle.ones([2, 2])))
    paddle.set_flags({"FLAGS_low_precision_op_list": 0})
    return paddle.base.core.get_low_precision_op_list()


@probes.add(HALVES, ["O1", "O2"])
def auto_cast(half, level):
    x = tensor(np.eye(2), "float32")
    with paddle.amp.auto_cast(dtype=half, level=level):
        y = F.linear(x, x)
        return [dtype_of(each) for each in (y, F.relu(y), y.exp(), paddle.inverse(y))]


@probes.add()
def has_fused_linear():
    return hasattr(paddle._C_ops, "linear_v2")


@probes.add(HALVES)
def linear_with_bias(half):
    with paddle.amp.auto_cast(dtype=half):
        return dtype_of(F.linear(paddle.eye(2), paddle.eye(2), paddle.ones([2])))


@probes.add(HALVES)
def static_list(half):
    return sorted(paddle.static.amp.AutoMixedPrecisionLists(dtype=half).unsupported_list)


@probes.add()
def kernel_dtypes():
    """For each op with a dense CPU kernel, that kernel's dtypes."""
    keys = paddle.base.core._get_registered_phi_kernels()
    prefix = "(CPU, Undefined(AnyLayout), "
    return {
        op: [key.removeprefix(prefix)[:-1] for key in of_op if key.startswith(prefix)]
        for op, of_op in keys.items()
    }


@probes.add(HALVES)
def fused_buffer(half):
    parts = [tensor(normal(5, seed), half) for seed in range(2)]
    before, buffer = [*map(array, parts)], paddle.empty([0], half)
    paddle._legacy_C_ops.coalesce_tensor(
        *(parts, parts, buffer, "copy_data", True, "use_align", False),
        *("dtype", paddle.base.framework.paddle_type_to_proto_type[buffer.dtype]),
    )
    buffer.scale_(2)
    return before, [*map(array, parts)]


@probes.add(HALVES)
def indexing(half):
    x = tensor(normal(MATRIX), half, needs_grad=True)
    picked = x[ids(4, 1), 2:5]
    picked.sum().backward()
    changed = x.detach().clone()
    changed[ids(0, 5), 1] = 0.1
    changed[2] = 0.3
    return array(x), array(picked), array(x.grad), array(changed)
