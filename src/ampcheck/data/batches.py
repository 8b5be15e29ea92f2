"""The batches of a run. Each depends only on the seed and the step, so all ranks agree."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from ampcheck.cases.recipe import Recipe
from ampcheck.data.tokens import Split, token_windows
from ampcheck.errors import UsageError
from ampcheck.models.api import IGNORED_LABEL, Model
from ampcheck.paddle_types import Nested

Batch = tuple[Nested, Nested]
"""Inputs and labels. Each is an array, or tuples and dicts of arrays and constants."""

_CONSTANTS = (bool, int, float, str, type(None))


def training_batch(model: Model, recipe: Recipe, step: int) -> Batch:
    return _draw(model, recipe, "train", np.random.default_rng([recipe.seed, 0, step]))


def validation_batch(model: Model, recipe: Recipe) -> Batch:
    return _draw(model, recipe, "validation", np.random.default_rng([recipe.seed, 1]))


def arrays(tree: object) -> Iterator[NDArray[np.number]]:
    if isinstance(tree, np.ndarray):
        yield tree
    elif isinstance(tree, Mapping | tuple | list):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from arrays(branch)


def mapped(change: Callable[[NDArray[np.number]], object], tree: object) -> Nested:
    """Return a copy of the nested tuples and dicts, with `change` applied to each array."""
    if isinstance(tree, Mapping):
        return {key: mapped(change, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        return tuple(mapped(change, branch) for branch in tree)
    return change(tree) if isinstance(tree, np.ndarray) else tree


def row_count(batch: Batch) -> int:
    return len(next(arrays(batch)))


def has_rows(array: NDArray[np.number], rows: int) -> bool:
    """Return whether the array has one entry for each row. A causal mask, for example, does not."""
    return array.shape[:1] == (rows,)


def micro_batches(batch: Batch, count: int) -> list[tuple[Batch, float]]:
    """Split a batch. Each part comes with its share of the labels, its weight in the mean loss."""
    if count == 1:
        return [(batch, 1.0)]
    rows = row_count(batch)
    parts = [
        _rows_of(batch, slice(start, start + rows // count))
        for start in range(0, rows, rows // count)
    ]
    sizes = [np.count_nonzero(next(arrays(part[::-1])) != IGNORED_LABEL) for part in parts]
    return [(part, size / sum(sizes)) for part, size in zip(parts, sizes, strict=True)]


def has_two_arrays(batch: Batch) -> bool:
    return all(isinstance(part, np.ndarray) for part in batch)


def require_two_arrays(model: Model, batch: Batch, feature: str) -> None:
    if not has_two_arrays(batch):
        raise UsageError(
            f"{feature} needs one array of inputs and one of labels, and {model.name}'s batch has "
            f"a tuple or a dict in their place. Choose a case without {feature}."
        )


def _rows_of(batch: Batch, chosen: slice) -> Nested:
    rows = row_count(batch)
    return mapped(lambda array: array[chosen] if has_rows(array, rows) else array, batch)


def _draw(model: Model, recipe: Recipe, split: Split, rng: np.random.Generator) -> Batch:
    inputs, labels = _inputs_and_labels(model, model.batch(rng))
    if tokens := recipe.tokens:
        require_two_arrays(model, (inputs, labels), "--data")
        rows, length = inputs.shape
        windows = token_windows(tokens, split, recipe.validation_fraction, rng, rows, length + 1)
        inputs, labels = windows[:, :-1], windows[:, 1:]
    if recipe.ragged:
        require_two_arrays(model, (inputs, labels), "ragged")
        # Later rows are longer, so that both micro-batches and data-parallel ranks are unequal.
        rows, length = labels.shape
        lengths = rng.integers(1, np.linspace(2, length, rows).astype(int), endpoint=True)
        labels = np.where(np.arange(length) < lengths[:, None], labels, IGNORED_LABEL)
    # Copy, because several batches are held at once and a model may reuse its arrays.
    inputs, labels = mapped(lambda array: np.array(array, order="C"), (inputs, labels))
    return inputs, labels


def _inputs_and_labels(model: Model, batch: Nested) -> Batch:
    if problem := next(_type_problems(batch, "the batch"), None):
        raise UsageError(
            f"{model.name}'s batch must return NumPy arrays, alone or in tuples and dicts, and "
            f"{problem}. Convert it with numpy.asarray."
        )
    if not np.ndim(next(arrays(batch), 0)):
        raise UsageError(f"{model.name}'s batch must start with a NumPy array, rows first.")
    if isinstance(batch, Mapping):
        return batch, batch.get("labels")
    # A model that computes its own loss takes its labels among its arguments.
    if isinstance(batch, np.ndarray) or not (model.loss or isinstance(batch[0], Mapping)):
        return batch, None
    return batch[0] if len(batch) == 2 else batch[:-1], batch[-1]


def _type_problems(tree: object, place: str) -> Iterator[str]:
    if isinstance(tree, Mapping | tuple | list):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _type_problems(branch, f"{place}[{key!r}]")
    elif isinstance(tree, np.ndarray) and tree.dtype.kind not in "biufc":
        yield f"{place} holds {tree.dtype}, not numbers"
    elif not isinstance(tree, (np.ndarray, *_CONSTANTS)):
        yield f"{place} is a {type(tree).__name__}"
