"""Where each rank imports Paddle itself, a launcher that expects many jobs starts them early."""

import os
import signal

import pytest
from soak import process_tree

from ampcheck.launch import RankFailure, limits, open_launcher


@pytest.fixture(params=["fork", "paddle"])
def warm(request, gpu_machine, monkeypatch, survivors):
    monkeypatch.setattr(limits, "standby_jobs", lambda _: 1)
    before = set(process_tree(os.getpid()))
    with open_launcher("gpu", request.param) as launcher:
        launcher.warm()
        yield launcher
        started = set(process_tree(os.getpid())) - before
    assert survivors(started) == []


def pids(seen):
    return {rank["pid"] for rank in seen}


def test_the_next_jobs_ranks_exist_before_it_and_serve_once(warm, job, monkeypatch):
    monkeypatch.setenv("ONLY_FIRST", "1")
    first = warm.run(job("surroundings"))
    waiting = set(process_tree(os.getpid()))
    monkeypatch.delenv("ONLY_FIRST")
    second = warm.run(job("surroundings"))
    assert pids(second) <= waiting - pids(first)
    assert [rank["device"] for rank in second] == ["gpu:0", "gpu:1"]
    assert "ONLY_FIRST" not in second[0]["environment"]


def test_ranks_that_imported_paddle_under_other_flags_are_not_used(warm, job, monkeypatch):
    warm.run(job("surroundings"))
    waiting = set(process_tree(os.getpid()))
    monkeypatch.setenv("FLAGS_check_nan_inf", "1")
    assert pids(warm.run(job("surroundings"))).isdisjoint(waiting)


def test_only_jobs_of_one_group_share_a_process(warm, job, tmp_path):
    def pid(shares):
        return warm.run(job("surroundings", ranks=1, shares=shares))[0]["pid"]

    first, alone, again, other = pid("a"), pid(None), pid("a"), pid("b")
    assert first == again
    assert len({first, alone, other}) == 3
    assert pid("a") == first
    warm.run(job("echo", ranks=1, shares="b"))
    assert (tmp_path / "logs" / "rank0.log").read_text() == "out of 0\nerr of 0\n"


@pytest.mark.parametrize("how", ["raise", "segfault", "sleep"])
def test_a_shared_process_that_failed_is_not_used_again(warm, job, how):
    before = warm.run(job("surroundings", ranks=1, shares="a"))
    with pytest.raises(RankFailure) as caught:
        warm.run(job("go_wrong", how, 1, shares="a", stall_seconds=0.5))
    assert "targets:go_wrong" in caught.value.facts["stack"]
    assert pids(warm.run(job("surroundings", ranks=1, shares="a"))) != pids(before)


def test_a_server_that_died_between_jobs_is_replaced(warm, job, survivors):
    server = warm.run(job("surroundings"))[0]["server"]
    os.kill(server, signal.SIGKILL)
    survivors([server])
    assert warm.run(job("echo")) == [[0, None], [1, None]]


def test_no_rank_is_started_ahead_where_memory_is_short(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc" / "meminfo").write_text("MemAvailable: 4000000 kB")
    assert (limits.standby_jobs(2, tmp_path), limits.standby_jobs(8, tmp_path)) == (1, 0)
