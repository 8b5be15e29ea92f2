"""`compute_once`, which xdist's workers use to share baselines and batches."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ampcheck.launch import lines
from ampcheck.once import compute_once


def test_callers_at_the_same_time_share_one_computation(tmp_path):
    calls = []

    def compute():
        calls.append(1)
        time.sleep(0.05)
        return b"result"

    with ThreadPoolExecutor(4) as pool:
        files = list(pool.map(lambda _: compute_once(tmp_path / "new", ["a"], compute), range(4)))
    assert [file.read_bytes() for file in files] == [b"result"] * 4
    assert len(calls) == 1
    assert compute_once(tmp_path / "new", ["b"], lambda: b"other").read_bytes() == b"other"


def test_a_computation_that_raises_is_tried_again(tmp_path):
    with pytest.raises(ZeroDivisionError):
        compute_once(tmp_path, "a", lambda: 1 / 0)
    assert compute_once(tmp_path, "a", lambda: b"result").read_bytes() == b"result"


def test_tests_share_nothing_while_their_lines_are_mapped(tmp_path, monkeypatch):
    for test in ("first", "second"):
        monkeypatch.setenv(lines.OF_JOBS, test)
        assert compute_once(tmp_path, "a", test.encode).read_text() == test


def test_equal_sets_are_one_key_whatever_their_order(tmp_path):
    assert list({0, 8}) != list({8, 0})
    compute_once(tmp_path, {0, 8}, lambda: b"first")
    assert compute_once(tmp_path, {8, 0}, lambda: b"second").read_bytes() == b"first"
