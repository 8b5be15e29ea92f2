"""The stall detector, on synthetic threads, since a test cannot control the machine's load."""

import math

import pytest

from ampcheck.launch.stalls import StallDetector, ThreadState


def verdict_within(ticks, thread_at, stall_seconds=2):
    clock = StallDetector(stall_seconds)
    return next(filter(None, (clock.tick({1: thread_at(tick)}) for tick in range(ticks))), None)


def main(runnable, cpu_seconds=0.0, sleeps=0):
    return ThreadState(True, runnable, cpu_seconds, sleeps)


def helper(runnable, cpu_seconds=0.0, sleeps=0):
    return ThreadState(False, runnable, cpu_seconds, sleeps)


@pytest.mark.parametrize(
    "thread_at",
    [
        pytest.param(lambda _: main(False), id="asleep"),
        pytest.param(lambda t: helper(False, t * 0.002, t * 50), id="polling"),
        pytest.param(lambda t: helper(True, t * 0.0002, t * 3), id="polling-under-load"),
    ],
)
def test_sleeping_and_polling_are_idle(thread_at):
    assert verdict_within(4, thread_at) is None
    assert verdict_within(5, thread_at) == "no rank made progress or used the CPU for 2 s"


@pytest.mark.parametrize(
    "thread_at",
    [
        pytest.param(lambda _: main(True), id="starved-of-all-cpu"),
        pytest.param(lambda _: helper(True), id="starved-helper"),
        pytest.param(lambda t: helper(False, t * 0.01, t * 3), id="helper-in-bursts"),
        pytest.param(lambda t: main(t % 4 == 0), id="runnable-now-and-then"),
    ],
)
def test_a_starved_rank_is_not_stuck(thread_at):
    assert verdict_within(1000, thread_at) is None


def test_the_limit_for_spinning_counts_cpu_time_and_not_wall_time():
    assert verdict_within(130, lambda t: main(True, t * 0.5)) == "no progress in 60 s of CPU time"
    assert verdict_within(1000, lambda t: main(True, t * 0.05)) is None


def test_even_a_starved_rank_cannot_be_silent_for_ever():
    assert verdict_within(1300, lambda _: main(True)) == "no progress for 600 s"


@pytest.mark.parametrize(
    ("thread_at", "ticks"),
    [
        pytest.param(lambda _: main(False), 4, id="asleep"),
        pytest.param(lambda t: main(t % 2 == 0), 6, id="asleep-in-a-loop"),
        pytest.param(lambda t: main(True, t), 4, id="spinning"),
        pytest.param(lambda t: main(True, t / 100), 301, id="starved"),
    ],
)
def test_a_pause_limit_does_not_count_the_wait_for_a_core(thread_at, ticks):
    clock = StallDetector(None)
    clock.pause_limit = 3
    *before, last = (clock.tick({1: thread_at(tick)}) for tick in range(ticks))
    assert (any(before), last) == (False, "no progress for 3 s, far longer than on the base")


def test_an_infinite_limit_never_fires():
    assert verdict_within(5000, lambda t: main(False, t), math.inf) is None


def test_ranks_that_all_wait_for_one_another_need_not_wait_for_the_limit():
    def verdicts(sleeps_at, stall_seconds=20):
        clock = StallDetector(stall_seconds)
        states = (ThreadState(True, False, 0.0, sleeps_at(tick), True) for tick in range(3))
        return [clock.tick({1: state}, all_wait=True) for state in states]

    assert verdicts(lambda _: 5) == [None, *["every rank is waiting for another"] * 2]
    assert verdicts(lambda tick: tick) == verdicts(lambda _: 5, math.inf) == [None] * 3
