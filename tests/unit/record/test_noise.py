"""Detailed noise has two properties of real rounding that the cheap noise lacks."""

from pathlib import Path

import numpy as np
import pytest

from ampcheck.launch import Job


@pytest.fixture(scope="module")
def looks(launcher):
    target = f"{Path(__file__).with_name('noise_on_rank.py')}:measure"
    return launcher.run(Job(target, None, 1, None))[0]


def test_a_gradient_that_a_norm_cancels_gets_noise(looks):
    assert looks[1][0] > 100 * looks[0][0]


def test_weights_that_round_alike_move_alike(looks):
    (first, _), (close, already_half) = looks[0][1], looks[1][1]
    assert np.all(close == -(2**-12))
    assert set(np.sign(first)) >= {-1, 1}
    assert np.any(already_half)


def test_only_the_stage_that_holds_a_gradient_rounds_it(launcher):
    target = f"{Path(__file__).with_name('noise_on_rank.py')}:quantized_on_one_stage"
    assert launcher.run(Job(target, None, 2, None)) == [2.0, None]
