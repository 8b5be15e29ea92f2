"""Layers with other than their default arguments, whose weights or inputs are split."""

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from helpers import near, numbers, split, split_dims, whole
from layer_calls import BATCH, call, claims_about, softmax
from paddle import nn

from ampcheck.contracts.bench import contract

_X, _Y = numbers(1, 4, 2, 4), numbers(2, 4, 2, 4)
_IMAGES = numbers(3, 2, 4, 4, 4)
_IDS = np.array([[0, 5, 1], [7, 2, 5], [1, 1, 6], [4, 3, 7]])
_LAST = {0: 2}
_BOTH = {0: 0, 1: 0}
_BY_OP_TESTS = []
"""For an op whose own rule fails on a split batch, which the op tests show."""
_SMALL = 2.0**-10
"""Near the largest epsilon that layer_norm takes."""


@contract
def test_embedding_arguments(bench):
    """The padding row gives zeros and gets no gradient, in any shard.

    The padding row lies in the first shard, in the second, and is counted from the end.
    """
    tables = [BATCH, {"weight": 0}, {"weight": 1}]
    uses = [
        call(
            nn.Embedding, _IDS, splits=tables, num_embeddings=8, embedding_dim=4, padding_idx=row,
            formula=lambda ids, table, row=row: table[ids] * (ids != row % 8)[..., None],
        )
        for row in (0, 5, -1)
    ]  # fmt: skip
    yield from claims_about(bench, uses)
    for row in (0, 5, -1):
        layer = nn.Embedding(8, 4, padding_idx=row)
        yield "the padding row starts at zero", layer.weight[row], np.zeros(4)
        layer(paddle.to_tensor(_IDS)).sum().backward()
        wanted = np.bincount(_IDS.ravel()) * (np.arange(8) != row % 8)
        yield "the padding row alone gets no gradient", layer.weight.grad[:, 0], wanted


@contract
def test_product_arguments(bench):
    """Biases, transposes and factors count once."""
    linear = [{"weight": 1, "bias": 0}, {0: 2, "weight": 0}, {0: 1}]
    square, sizes = numbers(4, 4, 4), {"in_features": 4, "out_features": 6}
    uses = [
        call(nn.Linear, _X, formula=lambda x, w, b: x @ w + b, splits=linear, **sizes),
        call(nn.Linear, _X, formula=np.matmul, splits=linear, bias_attr=False, **sizes),
        call(
            paddle.matmul, _X, square, formula=lambda x, w: x @ w.T, transpose_y=True,
            splits=[BATCH, {1: 0}, {0: 2, 1: 1}],
        ),
        call(
            paddle.matmul, _X, _Y, formula=lambda x, y: x.swapaxes(1, 2) @ y, transpose_x=True,
            splits=[_BOTH, {0: 1, 1: 1}],
        ),
        call(
            paddle.addmm, square, square, square.T.copy(), beta=0.5, alpha=2.0,
            formula=lambda c, a, b: 0.5 * c + 2 * a @ b, splits=[_BOTH, {1: 1, 2: 0}],
        ),
    ]  # fmt: skip
    return claims_about(bench, uses)


def _normalized(x, axes, epsilon=0.25):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def _grouped(x, weight, bias):
    groups = _normalized(x.reshape(2, 2, -1), 2).reshape(x.shape)
    return groups * weight[:, None, None] + bias[:, None, None]


@contract
def test_norm_arguments(bench):
    """Norms obey their epsilon, shape, groups and format."""
    rows = [BATCH, {0: 1}, _LAST]
    groups = {"num_groups": 2, "num_channels": 4, "epsilon": 0.25}
    uses = [
        call(
            nn.LayerNorm, _X, normalized_shape=4, epsilon=_SMALL, splits=[*rows, {"weight": 0}],
            formula=lambda x, w, b: _normalized(x, 2, _SMALL) * w + b,
        ),
        call(
            nn.LayerNorm, _X, normalized_shape=[2, 4], epsilon=_SMALL, splits=rows,
            formula=lambda x, w, b: _normalized(x, (1, 2), _SMALL) * w.reshape(2, 4)
            + b.reshape(2, 4),
        ),
        call(
            nn.LayerNorm, _X, normalized_shape=4, epsilon=_SMALL, bias_attr=False, splits=rows,
            formula=lambda x, w: _normalized(x, 2, _SMALL) * w,
        ),
        call(nn.GroupNorm, _IMAGES, formula=_grouped, splits=[BATCH, {0: 1}], **groups),
        call(
            nn.GroupNorm, _IMAGES, data_format="NHWC", **groups,
            formula=lambda x, w, b: np.moveaxis(_grouped(np.moveaxis(x, 3, 1), w, b), 1, 3),
        ),
        call(
            nn.InstanceNorm2D, _IMAGES, num_features=4, epsilon=0.25, splits=_BY_OP_TESTS,
            formula=lambda x, w, b: _normalized(x, (2, 3)) * w[:, None, None] + b[:, None, None],
        ),
        call(
            F.normalize, _X + 2, p=1, axis=1,
            formula=lambda x: x / np.abs(x).sum(1, keepdims=True),
        ),
    ]  # fmt: skip
    return claims_about(bench, uses)


def convolved(
    x,
    weight,
    bias=None,
    *,
    stride=1,
    padding=0,
    dilation=1,
    groups=1,
    padding_mode="zeros",
    data_format="NCHW",
):
    x = np.moveaxis(x, data_format.index("C"), 1)
    mode = {"zeros": "constant", "circular": "wrap"}.get(padding_mode, padding_mode)
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], mode)
    span = dilation * (weight.shape[-1] - 1) + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, (span, span), (2, 3))
    windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    output = np.concatenate([np.einsum("nchwij,ocij->nhwo", *pair) for pair in pairs], 3)
    return np.moveaxis(output + (0 if bias is None else bias), 3, data_format.index("C"))


@contract
def test_convolution_arguments(bench):
    """Convolutions obey their stride, dilation, groups and padding."""
    settings = [
        {"stride": 2, "padding": 1},
        {"dilation": 2, "padding": 2},
        {"groups": 2},
        {"groups": 4, "padding": 1},
        {"padding": 1, "padding_mode": "reflect"},
        {"padding": 1, "padding_mode": "circular"},
        {"padding": 1, "data_format": "NHWC"},
    ]
    uses = [
        call(
            nn.Conv2D, _IMAGES, in_channels=4, out_channels=4, kernel_size=3, **options,
            splits=_BY_OP_TESTS if options.get("groups") == 4 else [BATCH],
            formula=lambda *tensors, options=options: convolved(*tensors, **options),
        )
        for options in settings
    ]  # fmt: skip
    return claims_about(bench, uses)


def _windows(x, fill):
    """Return the windows of a pool of 3 with a stride of 2 and a padding of 1."""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]


@contract
def test_pooling_arguments(bench):
    """Pools, upsampling and padding obey their arguments."""
    x = np.random.default_rng(0).permutation(128).reshape(_IMAGES.shape).astype(np.float32) / 64
    pool = {"kernel_size": 3, "stride": 2, "padding": 1, "splits": [BATCH, {0: 1}]}
    uses = [
        call(nn.MaxPool2D, x, formula=lambda x: _windows(x, -9).max((4, 5)), **pool),
        call(nn.AvgPool2D, x, formula=lambda x: np.nanmean(_windows(x, np.nan), (4, 5)), **pool),
        call(
            nn.AvgPool2D, x, formula=lambda x: _windows(x, 0).mean((4, 5)), exclusive=False, **pool
        ),
        call(
            nn.AdaptiveAvgPool2D, x, output_size=1, data_format="NHWC",
            formula=lambda x: x.mean((1, 2), keepdims=True),
        ),
        call(nn.Upsample, x, scale_factor=2, formula=lambda x: x.repeat(2, 2).repeat(2, 3)),
        call(
            F.pad, x, pad=[1, 0, 0, 2], value=0.5, splits=[BATCH, {0: 3}],
            formula=lambda x: np.pad(x, [(0, 0), (0, 0), (0, 2), (1, 0)], constant_values=0.5),
        ),
    ]  # fmt: skip
    return claims_about(bench, uses)


@contract
def test_activation_arguments(bench):
    """Activations obey their axis and their constants."""
    x, every = _X + np.float32(0.125), [BATCH, {0: 1}, _LAST]
    uses = [
        call(nn.Softmax, x, axis=1, formula=lambda x: softmax(x, 1), splits=every),
        call(nn.LogSoftmax, x, axis=0, formula=lambda x: np.log(softmax(x, 0)), splits=every),
        call(
            nn.GELU, x, approximate=True, splits=[_LAST],
            formula=lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        ),
        call(nn.LeakyReLU, x, negative_slope=0.25, formula=lambda x: np.maximum(x, x / 4)),
        call(nn.Softplus, x, beta=2, formula=lambda x: np.log1p(np.exp(2 * x)) / 2),
        call(
            nn.PReLU, x, num_parameters=2, splits=[BATCH, {0: 1, "_weight": 0}],
            formula=lambda x, slope: np.where(x > 0, x, x * slope[:, None]),
        ),
        call(F.glu, x, axis=1, formula=lambda x: x[:, :1] / (1 + np.exp(-x[:, 1:])), splits=every),
    ]  # fmt: skip
    return claims_about(bench, uses)


def _attended(x, memory, mask, *parameters):
    weights, biases = parameters[::2], parameters[1::2]
    query, key, value = (
        (source @ weight + bias).reshape(4, 2, 2, 2).swapaxes(1, 2)
        for source, weight, bias in zip((x, memory, memory), weights, biases, strict=False)
    )
    scores = np.where(mask, query @ key.swapaxes(2, 3) / np.sqrt(2), -np.inf)
    return (softmax(scores) @ value).swapaxes(1, 2).reshape(x.shape) @ weights[3] + biases[3]


class CrossAttention(nn.MultiHeadAttention):
    def forward(self, x, memory, mask):
        return super().forward(x, memory, memory, mask)


@contract
def test_attention_arguments(bench):
    """Masked cross-attention may be split by rows or by heads."""
    heads = {f"{part}_proj.weight": 1 for part in "qkv"}
    heads |= {"q_proj.bias": 0, "k_proj.bias": 0, "v_proj.bias": 0, "out_proj.weight": 0}
    use = call(
        CrossAttention, _X, _Y[..., :2].copy(), np.tri(2, dtype=bool)[None, None],
        formula=_attended, splits=[_BOTH, heads], embed_dim=4, num_heads=2, kdim=2, vdim=2,
    )  # fmt: skip
    return claims_about(bench, [use])


@contract
def test_dropout_arguments(bench):
    """Dropout obeys its rate, mode and axes."""

    def dropped(layer):
        return whole(layer(split(np.ones((8, 16, 2, 2), np.float32), bench.mesh, 0)))

    paddle.seed(dist.get_rank() // bench.case.tp)
    values = dropped(nn.Dropout(0.75))
    yield "what dropout keeps is scaled up", np.unique(values), [0, 4]
    yield near("dropout drops its share", np.mean(values == 0), 0.75, 0.2)
    late = nn.Dropout(0.75, mode="downscale_in_infer")
    yield "downscale_in_infer does not scale in training", np.unique(dropped(late)), [0, 1]
    yield "downscale_in_infer scales in evaluation", np.unique(dropped(late.eval())), [0.25]
    late.train()
    for layer in (nn.Dropout(0.5, axis=[0, 1]), nn.Dropout2D(0.5)):
        values = dropped(layer)
        claim = f"{type(layer).__name__} drops whole channels"
        yield claim, [np.ptp(values, (2, 3)).max(), np.unique(values)], [0, [0, 2]]
    yield "a rate of 1 drops everything", np.unique(dropped(nn.Dropout(1.0))), [0]


@contract(on=["dp2", "tp2"])
def test_lazy_initializers(bench):
    """Lazy initializers obey their arguments on a split weight.

    The fans are given, because a separate case tests those that Xavier computes.
    """
    init = nn.initializer
    starts = ((init.Constant(0.5), 0.5, 0.0), (init.XavierNormal(6, 2, gain=2.0), 0.0, 1.0))
    for start, mean, spread in (*starts, (init.XavierUniform(6, 2), 0.0, 0.5)):
        with paddle.LazyGuard():
            layer = nn.Linear(64, 64, paddle.ParamAttr(initializer=start), False)
        weight = dist.shard_tensor(layer.weight, bench.mesh, [dist.Shard(0), dist.Shard(1)])
        weight.initialize()
        values, claim = whole(weight), f"a lazy {type(start).__name__} obeys its arguments"
        yield near(claim, np.array([values.mean(), values.std()]), [mean, spread], 0.1)
        yield f"{claim} and its split", [values.shape, split_dims(weight)], [[64, 64], [0, 1]]
