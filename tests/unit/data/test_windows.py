import os

import numpy as np
import pytest

from ampcheck.data.tokens import token_windows
from ampcheck.errors import UsageError


@pytest.fixture
def tokens(prepare, tmp_path):
    """Each token is its own position."""
    np.arange(100, dtype="<u2").tofile(tmp_path / "count.bin")
    return prepare(tmp_path / "count.bin", dtype="uint16")


def draw(tokens, split, seed=0):
    return token_windows(tokens, split, 0.2, np.random.default_rng(seed), 2000, 8)


def test_windows_cover_their_split_and_never_leave_it(tokens):
    train, validation = draw(tokens, "train"), draw(tokens, "validation")
    assert (train.shape, train.dtype, type(train)) == ((2000, 8), np.int64, np.ndarray)
    assert (np.diff(train) == 1).all()
    assert set(train.flat) == set(range(80))
    assert set(validation.flat) == set(range(80, 100))


def test_the_generator_alone_decides_the_windows(tokens):
    assert np.array_equal(draw(tokens, "train"), draw(tokens, "train"))
    assert not np.array_equal(draw(tokens, "train"), draw(tokens, "train", seed=1))


@pytest.mark.parametrize(
    ("fraction", "longest", "split"),
    [(0.2, 20, "validation"), (0.9, 10, "train"), (0, 100, "train")],
)
def test_each_split_must_hold_a_sequence(tokens, fraction, longest, split):
    rng = np.random.default_rng(0)
    assert token_windows(tokens, split, fraction, rng, 1, longest).shape == (1, longest)
    with pytest.raises(UsageError, match=f"leave {longest} for the {split} split"):
        token_windows(tokens, split, fraction, rng, 1, longest + 1)


def test_a_file_cut_short_during_a_run_is_named(tokens):
    os.truncate(tokens.path, 50)
    with pytest.raises(UsageError, match="cut short during the run"):
        draw(tokens, "train")
