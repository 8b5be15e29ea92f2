from dataclasses import replace

import numpy as np
import pytest

from ampcheck.cases.recipe import Recipe
from ampcheck.data.batches import micro_batches, training_batch, validation_batch
from ampcheck.errors import UsageError
from ampcheck.models.api import IGNORED_LABEL, Model

MODEL = Model("toy", print, lambda rng: (rng.random((16, 8)), rng.integers(9, size=(16, 8))), print)


def test_a_batch_follows_from_the_seed_and_the_step_alone():
    drawn = [training_batch(MODEL, Recipe(seed), step) for seed in (0, 1) for step in (0, 1)]
    drawn += [validation_batch(MODEL, Recipe(seed)) for seed in (0, 1)]
    assert len({inputs.tobytes() for inputs, _ in drawn}) == 6
    again = training_batch(MODEL, Recipe(1, steps=99, optimizer="sgd", clip=True), 1)
    np.testing.assert_array_equal(again, drawn[3])


def test_ragged_micro_batches_are_weighted_by_their_labels():
    inputs, labels = training_batch(MODEL, Recipe(ragged=True), 0)
    assert (labels[:, 0] != IGNORED_LABEL).all()
    parts = micro_batches((inputs, labels), 4)
    np.testing.assert_array_equal(np.concatenate([x for (x, _), _ in parts]), inputs)
    assert len({share for _, share in parts}) > 1
    mean = sum(share * x[y != IGNORED_LABEL].mean() for (x, y), share in parts)
    assert mean == pytest.approx(inputs[labels != IGNORED_LABEL].mean())


X, MASK, Y = np.ones((4, 3)), np.zeros((4, 3)), np.arange(4)


def drawn(batch, **fields):
    return training_batch(replace(MODEL, batch=lambda _: batch, **fields), Recipe(), 0)


@pytest.mark.parametrize(
    ("batch", "fields", "wanted"),
    [
        ([X, Y], {}, (X, Y)),
        ((X, MASK, Y), {}, ((X, MASK), Y)),
        (({"x": X, "cache": False}, (Y, MASK)), {}, ({"x": X, "cache": False}, (Y, MASK))),
        ({"x": X, "labels": Y}, {}, ({"x": X, "labels": Y}, Y)),
        ((X, Y), {"loss": None}, ((X, Y), None)),
        (({"x": X, "labels": Y}, Y), {"loss": None}, ({"x": X, "labels": Y}, Y)),
        (X, {"loss": None}, (X, None)),
    ],
)
def test_each_form_of_batch_gives_inputs_and_labels(batch, fields, wanted):
    np.testing.assert_equal(drawn(batch, **fields), wanted)


def test_micro_batches_cut_every_array_that_has_rows():
    causal, labels = np.tri(3), np.array([1, IGNORED_LABEL, 2, 3])
    batch = drawn({"x": X, "causal": causal, "labels": labels})
    ((first, _), share), _ = micro_batches(batch, 2)
    np.testing.assert_equal(first, {"x": X[:2], "causal": causal, "labels": labels[:2]})
    assert share == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("batch", "said"),
    [
        (([1], [2]), "must start with a NumPy array"),
        ((np.array(1), Y), "must start with a NumPy array"),
        (({"x": X, "y": range(4)}, Y), r"the batch\[0\]\['y'\] is a range"),
        ((X, np.array(["a"] * 4)), "holds <U1, not numbers"),
    ],
)
def test_a_batch_that_is_not_arrays_is_refused(batch, said):
    with pytest.raises(UsageError, match=said):
        drawn(batch)


def test_a_batch_outlives_the_next_one_of_a_model_that_refills_its_arrays():
    inputs, labels = np.zeros((4, 2)), np.zeros(4, int)
    model = replace(MODEL, batch=lambda rng: (rng.random(out=inputs), labels))
    first, second = (training_batch(model, Recipe(), step)[0] for step in (0, 1))
    assert (first != second).all()
