"""The batches of a run. Each follows from the seed and the step alone, on every rank."""

from typing import Any, Literal

import numpy as np

from ampcheck.cases.recipe import Recipe
from ampcheck.data import TokenFile, token_windows
from ampcheck.errors import UsageError
from ampcheck.models.api import IGNORED_LABEL, Model

Batch = tuple[Any, Any]


def training_batch(model: Model, recipe: Recipe, step: int) -> Batch:
    return _draw(model, recipe, "train", np.random.default_rng([recipe.seed, 0, step]))


def validation_batch(model: Model, recipe: Recipe) -> Batch:
    return _draw(model, recipe, "validation", np.random.default_rng([recipe.seed, 1]))


def micro_batches(batch: Batch, count: int) -> list[tuple[Batch, float]]:
    """Each part with its share of the labels, which is its weight in the mean loss."""
    inputs, labels = (np.split(array, count) for array in batch)
    sizes = [np.count_nonzero(part != IGNORED_LABEL) for part in labels]
    return [((x, y), size / sum(sizes)) for x, y, size in zip(inputs, labels, sizes, strict=True)]


def _draw(
    model: Model, recipe: Recipe, split: Literal["train", "validation"], rng: np.random.Generator
) -> Batch:
    batch = model.batch(rng)
    if not (len(batch) == 2 and all(isinstance(part, np.ndarray) and part.ndim for part in batch)):
        raise UsageError(f"{model.name}'s batch must return two NumPy arrays: inputs and labels.")
    inputs, labels = batch
    if recipe.tokens:
        rows, length = inputs.shape
        tokens = TokenFile(**recipe.tokens)
        windows = token_windows(tokens, split, recipe.validation_fraction, rng, rows, length + 1)
        inputs, labels = windows[:, :-1], windows[:, 1:]
    if recipe.ragged:
        # Later rows are longer, so that both micro-batches and data-parallel ranks are unequal.
        rows, length = labels.shape
        lengths = rng.integers(1, np.linspace(2, length, rows).astype(int), endpoint=True)
        labels = np.where(np.arange(length) < lengths[:, None], labels, IGNORED_LABEL)
    # Copies: several batches are held at once, and a model may refill the same arrays.
    return np.array(inputs, order="C"), np.array(labels, order="C")
