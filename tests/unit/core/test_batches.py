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


def test_ragged_micro_batches_weigh_in_by_their_labels():
    inputs, labels = training_batch(MODEL, Recipe(ragged=True), 0)
    assert (labels[:, 0] != IGNORED_LABEL).all()
    parts = micro_batches((inputs, labels), 4)
    np.testing.assert_array_equal(np.concatenate([x for (x, _), _ in parts]), inputs)
    assert len({share for _, share in parts}) > 1
    mean = sum(share * x[y != IGNORED_LABEL].mean() for (x, y), share in parts)
    assert mean == pytest.approx(inputs[labels != IGNORED_LABEL].mean())


@pytest.mark.parametrize("batch", [([1], [2]), (np.ones(2),) * 3, (np.ones(2), np.array(1))])
def test_a_batch_that_is_not_two_arrays_is_refused(batch):
    with pytest.raises(UsageError, match="toy's batch must return two NumPy arrays"):
        training_batch(replace(MODEL, batch=lambda _: batch), Recipe(), 0)


def test_a_batch_outlives_the_next_one_of_a_model_that_refills_its_arrays():
    inputs, labels = np.zeros((4, 2)), np.zeros(4, int)
    model = replace(MODEL, batch=lambda rng: (rng.random(out=inputs), labels))
    first, second = (training_batch(model, Recipe(), step)[0] for step in (0, 1))
    assert (first != second).all()
