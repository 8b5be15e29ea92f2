"""Losses and reductions with other than their default arguments, on split inputs."""

import functools

import numpy as np
import paddle
import paddle.nn.functional as F
from helpers import numbers
from layer_calls import BATCH, Use, call, claims_about, softmax
from paddle import nn

from ampcheck.contracts.bench import contract

_LOGITS, _OTHER = 2 * numbers(1, 8, 4), numbers(2, 8, 4) + np.float32(0.25)
_LABELS = np.array([1, 1, 1, 0, 3, 2, 1, 2])
"""Ignoring class 1 leaves the ranks different numbers of rows, so a mean of means is wrong."""
_CLASSES = np.array([0.5, 1, 2, 4], np.float32)
_ROWS = {0: 0, 1: 0}


def _cross_entropy(
    logits,
    labels,
    weight=(1, 1, 1, 1),
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
):
    shares = np.asarray(weight)[labels % 4] * (labels != ignore_index)
    targets = (1 - label_smoothing) * np.eye(4)[labels % 4] + label_smoothing / 4
    losses = -(targets * np.log(softmax(logits))).sum(-1) * shares
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / shares.sum()}[reduction]


def _classifying(kind, labels=_LABELS, **options):
    def make():
        weight = {"weight": paddle.to_tensor(_CLASSES)} if "weight" in options else {}
        loss = kind(**options | weight)
        return (lambda x, y: loss(F.log_softmax(x), y)) if kind is nn.NLLLoss else loss

    name = f"{kind.__name__}({options}) of labels from {labels.min()}"
    formula = functools.partial(_cross_entropy, **options)
    # Paddle says that it cannot split the classes of soft labels.
    splits = [_ROWS] if "label_smoothing" in options else [_ROWS, {0: 1}]
    return Use(name, make, [_LOGITS, labels], formula, splits)


@contract
def test_cross_entropy_arguments(bench):
    """Ignored labels, weights and smoothing count on all ranks.

    The logits are split by rows, and by classes as in a language model's head.
    """
    weight, padded = _CLASSES.tolist(), np.where(_LABELS == 1, -100, _LABELS)
    uses = [
        _classifying(nn.CrossEntropyLoss, padded, reduction="sum"),
        _classifying(nn.CrossEntropyLoss, padded, reduction="none"),
        _classifying(nn.CrossEntropyLoss, ignore_index=1),
        _classifying(nn.CrossEntropyLoss, ignore_index=0, reduction="sum"),
        _classifying(nn.CrossEntropyLoss, weight=weight),
        _classifying(nn.CrossEntropyLoss, weight=weight, ignore_index=1),
        _classifying(nn.CrossEntropyLoss, label_smoothing=0.25),
        _classifying(nn.NLLLoss, weight=weight, ignore_index=1),
        call(
            F.cross_entropy, _LOGITS.reshape(2, 4, 4), _LABELS.reshape(2, 4), axis=1,
            formula=lambda x, y: _cross_entropy(x.swapaxes(1, 2), y), splits=[_ROWS],
        ),
        Use(
            "cross_entropy(soft_label=True)",
            lambda: lambda x, y: F.cross_entropy(x, F.softmax(y).detach(), soft_label=True),
            [_LOGITS, _OTHER],
            lambda x, y: -(softmax(y) * np.log(softmax(x))).sum(1).mean(),
            [_ROWS],
        ),
    ]  # fmt: skip
    return claims_about(bench, uses)


def _huber(x, y):
    error = np.abs(x - y)
    return np.where(error < 0.5, error**2 / 2, 0.5 * error - 0.125).mean()


def _binary(x, labels, weight, positive):
    return (
        weight * (positive * labels * np.log1p(np.exp(-x)) + ~labels * np.log1p(np.exp(x)))
    ).mean()


def _weighted_binary(x, labels):
    weight, positive = paddle.to_tensor(_CLASSES), paddle.to_tensor(_CLASSES[::-1].copy())
    return nn.BCEWithLogitsLoss(weight, pos_weight=positive)(x, labels.astype("float32"))


@contract
def test_other_losses(bench):
    """The other losses obey their reduction and their weights."""
    pair, both = (_LOGITS, _OTHER), [_ROWS, {0: 1, 1: 1}]
    uses = [
        call(
            nn.MSELoss, *pair, reduction="sum", splits=both,
            formula=lambda x, y: ((x - y) ** 2).sum(),
        ),
        call(nn.L1Loss, *pair, reduction="none", formula=lambda x, y: abs(x - y), splits=both),
        call(nn.SmoothL1Loss, *pair, delta=0.5, formula=_huber, splits=both),
        call(
            nn.KLDivLoss, *pair, reduction="batchmean", log_target=True, splits=both,
            formula=lambda x, y: (np.exp(y) * (y - x)).sum() / len(x),
        ),
        call(
            _weighted_binary, _LOGITS, _OTHER > 0, splits=both,
            formula=lambda x, y: _binary(x, y, _CLASSES, _CLASSES[::-1]),
        ),
        call(
            nn.CosineSimilarity, *pair, axis=0, splits=both,
            formula=lambda x, y: (x * y).sum(0) / np.sqrt((x * x).sum(0) * (y * y).sum(0)),
        ),
    ]  # fmt: skip
    return claims_about(bench, uses)


@contract
def test_reduction_arguments(bench):
    """Reductions and shifts are right along a split axis.

    This covers the arguments that Paddle's Python handles. The op tests cover the kernels.
    """
    x = np.random.default_rng(0).permutation(32).reshape(8, 4).astype(np.float32) / 16
    both = [BATCH, {0: 1}]
    formulas = (
        (paddle.mean, {"axis": 0, "keepdim": True}, lambda x: x.mean(0, keepdims=True)),
        (paddle.sum, {"axis": [-1]}, lambda x: x.sum(-1)),
        (paddle.var, {"axis": 0}, lambda x: x.var(0, ddof=1)),
        (paddle.std, {"axis": 0, "unbiased": False}, lambda x: x.std(0)),
        (paddle.cumsum, {"axis": 0}, lambda x: x.cumsum(0)),
        (paddle.clip, {"min": 0.53125}, lambda x: x.clip(0.53125)),
        (paddle.scale, {"scale": 2.0, "bias": 1.0, "bias_after_scale": False}, lambda x: 2 * x + 2),
        (paddle.tril, {"diagonal": -1}, lambda x: np.tril(x, -1)),
        (paddle.roll, {"shifts": 1, "axis": 0}, lambda x: np.roll(x, 1, 0)),
    )
    uses = [
        call(op, x, formula=formula, splits=both, **options) for op, options, formula in formulas
    ]
    return claims_about(bench, uses)
