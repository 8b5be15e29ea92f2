"""What CPU ranks add for static graphs: a communicator for each ring, and send and recv."""

from pathlib import Path

import numpy as np
import pytest

from ampcheck.launch import Job

COUNTING = np.arange(6).reshape(2, 3)


@pytest.fixture(scope="module")
def outputs(launcher, tmp_path_factory):
    target = f"{Path(__file__).with_name('rings.py')}:run"
    return list(launcher.run(Job(target, {}, 3, tmp_path_factory.mktemp("rings"))))


@pytest.mark.parametrize("ranks", [[0, 1], [1, 2], [2, 0]], ids=str)
def test_each_ring_sums_over_its_own_ranks(outputs, ranks):
    expected = sum(COUNTING + 10**rank for rank in ranks)
    for rank in ranks:
        np.testing.assert_array_equal(outputs[rank][f"sum {ranks}"], expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32"])
def test_a_message_reaches_its_peer(outputs, dtype):
    np.testing.assert_array_equal(outputs[0][dtype], COUNTING + 100)
