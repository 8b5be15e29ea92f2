"""The names under which trainers log the training loss and the step."""

import functools
import re
import unicodedata
from enum import IntEnum
from typing import NamedTuple

EVALUATION_WORDS = frozenset(
    {"eval", "evaluation", "evaluating", "val", "valid", "validate", "validation", "test", "dev"}
)
_NOT_THE_LOSS = EVALUATION_WORDS | {
    *("scale", "scaled", "scaler", "scaling", "weight", "coef", "coeff"),
    *("min", "max", "std", "best", "final", "ppl", "time", "fn", "type", "band"),
}
_TRAINING_LOSSES = (
    *("train loss", "training loss", "loss train", "lm loss", "train lm loss"),
    *("train loss step", "reduced train loss", "loss metrics global avg loss", "losses"),
)
GLOBAL_STEP_NAMES = ("global step", "train global step", "trainer global step", "num updates")
STEP_NAMES = (
    *(*GLOBAL_STEP_NAMES, "step", "train step", "training step", "iteration", "iter"),
    *("steps", "global steps", "iterations", "iters"),
)


class Selection(NamedTuple):
    """What to read, where a file is ambiguous."""

    column: str | None = None
    pattern: str | None = None
    case: str | None = None
    step: str | None = None
    restart: str | None = None  # "epoch" or "run": what starts where steps go back

    @property
    def step_names(self) -> tuple[str, ...]:
        return (words(self.step),) if self.step else STEP_NAMES


class Match(IntEnum):
    """How well a name matches the loss. The name with the lowest value is chosen."""

    EXACT = 0
    CLOSE = 1
    LIKELY = 2
    GUESS = 4  # 3 is for a plain "loss" that has no step


@functools.lru_cache(4096)
def words(name: str) -> str:
    """Normalize a name: Train/Loss, train_loss and trainLoss all become `train loss`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})", " ", unicodedata.normalize("NFKC", name))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


@functools.lru_cache(4096)
def match_loss(name: str, column: str | None) -> Match | None:
    """Match a name. W&B names a column "RUN - METRIC", and `column` may give either part."""
    run, _, metric = name.rpartition(" - ")
    if not column:
        return _match_training_loss(words(metric))
    if name.strip() == column.strip():
        return Match.EXACT
    if words(column) in (words(name), words(metric)):
        return Match.CLOSE
    if run and words(run) == words(column):
        match = _match_training_loss(words(metric))
        return None if match is None else max(match, Match.LIKELY)
    return None


def _match_training_loss(name: str) -> Match | None:
    if name == "loss":
        return Match.EXACT
    if name in _TRAINING_LOSSES:
        return Match.CLOSE
    if name in ("total loss", "loss total", "train total loss", "value"):
        return Match.LIKELY
    parts = name.split()
    return Match.GUESS if "loss" in parts and _NOT_THE_LOSS.isdisjoint(parts) else None
