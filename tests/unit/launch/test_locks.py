import os
import threading
import uuid

import pytest

from ampcheck.errors import UsageError
from ampcheck.launch import locks


@pytest.fixture
def names():
    return [str(uuid.uuid4()) for _ in range(4)]


def test_no_lock_is_held_twice(names):
    in_use, clashes, finished = set(), [], []

    def borrow_often(pool, count):
        for _ in range(30):
            with locks.borrow(pool, count) as held:
                clashes.extend(in_use & set(held))
                in_use.update(held)
                os.sched_yield()
                in_use.difference_update(held)
        finished.append(count)

    # Pools that overlap stand for users with different CUDA_VISIBLE_DEVICES.
    plans = [(names, 1), (names, 2), (names, 4), (names[:3], 2), (names[::-1][:3], 3)]
    threads = [threading.Thread(target=borrow_often, args=plan, daemon=True) for plan in plans]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert (clashes, len(finished)) == ([], len(plans))


def test_a_small_job_does_not_overtake_a_large_one_that_waits(names):
    order = []

    def start(count):
        def borrow():
            with locks.borrow(names, count, is_waiting.set):
                order.append(count)

        is_waiting, thread = threading.Event(), threading.Thread(target=borrow)
        thread.start()
        assert is_waiting.wait(60)
        return thread

    with locks.borrow(names, 1):
        threads = [start(4), start(1)]
    for thread in threads:
        thread.join()
    assert order == [4, 1]


def test_workers_of_one_xdist_run_share_the_cores(monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_TESTRUNUID", uuid.uuid4().hex)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    with locks.borrow_cores(2) as first, locks.borrow_cores(2) as second:
        assert len({*first, *second}) == 2 * locks.RANKS_PER_CORE
    with locks.borrow_cores(16) as everything:
        assert set(everything) == {*first, *second}


def test_a_launcher_holds_cores_while_its_ranks_run(launcher, job, monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_TESTRUNUID", uuid.uuid4().hex)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    with locks.borrow_cores(2) as free:
        pass
    during = set()

    def borrow_two(_):
        with locks.borrow_cores(2) as held:
            during.update(held)

    launcher.run(job("leave_a_child", ranks=2, on_progress=borrow_two))
    assert len(during) == 2
    assert during.isdisjoint(free)


def test_a_lone_rank_does_not_wait_for_a_job_that_holds_every_core(monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_TESTRUNUID", uuid.uuid4().hex)
    with locks.borrow_cores(1024) as everything, locks.borrow_cores(1) as lone:
        assert everything
        assert lone is None


def test_ranks_run_apart_only_on_idle_cores(launcher, job, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_TESTRUNUID", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert launcher.run(job("own_world", apart=True)) == [[0, 0, 1], [1, 0, 1]]
    monkeypatch.setenv("PYTEST_XDIST_TESTRUNUID", uuid.uuid4().hex)
    with pytest.raises(UsageError, match="too few idle cores"):
        launcher.run(job("own_world", apart=True))


def test_a_serial_run_waits_for_no_cores(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_TESTRUNUID", raising=False)
    with locks.borrow_cores(64) as first, locks.borrow_cores(64) as second:
        assert first is second is None
