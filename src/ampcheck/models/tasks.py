"""The synthetic data and the loss of the built-in models. Each task is learnable in 20 steps."""

import functools

import numpy as np
import paddle
import paddle.nn.functional as F

from ampcheck.models.api import IGNORED_LABEL
from ampcheck.paddle_types import Array, Tensor

ROWS, SEQUENCE, WIDTH, VOCAB_SIZE, CLASSES = 16, 8, 16, 32, 4


def widened(x: Tensor) -> Tensor:
    return x.astype("float32") if x.dtype in (paddle.float16, paddle.bfloat16) else x


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean loss over the labels that are not ignored, computed in fp32."""
    with paddle.amp.auto_cast(False):
        labels = labels.unsqueeze(-1)
        losses = F.cross_entropy(widened(logits), labels, reduction="none")
        return losses.sum() / (labels != IGNORED_LABEL).astype(losses.dtype).sum()


def token_batch(
    rng: np.random.Generator, rows: int = ROWS, length: int = SEQUENCE
) -> tuple[Array, Array]:
    """Draw sequences in which 90% of the tokens are a fixed function of the previous token."""
    tokens = rng.integers(VOCAB_SIZE, size=(rows, length + 1))
    follows = rng.random(tokens.shape) < 0.9
    for position in range(1, length + 1):
        successors = (5 * tokens[:, position - 1] + 3) % VOCAB_SIZE
        tokens[:, position] = np.where(follows[:, position], successors, tokens[:, position])
    return tokens[:, :-1], tokens[:, 1:]


def pattern_batch(
    rng: np.random.Generator, rows: tuple[int, ...], *shape: int
) -> tuple[Array, Array]:
    """Draw inputs that are their class's fixed pattern plus noise of the same variance."""
    labels = rng.integers(CLASSES, size=rows)
    return (_patterns(shape)[labels] + rng.normal(size=(*rows, *shape))).astype("float32"), labels


@functools.cache
def _patterns(shape: tuple[int, ...]) -> Array:
    rng = np.random.default_rng(0)
    by_channel = rng.normal(size=(CLASSES, shape[0], *[1] * len(shape[1:])))  # survives pooling
    return np.asarray((by_channel + rng.normal(size=(CLASSES, *shape))) / np.sqrt(2))
