"""A launcher that expects many jobs keeps its servers between them, but no rank."""

import os
import signal

import psutil
import pytest

from ampcheck.launch import locks, open_launcher


def descendants(pid=None):
    return {child.pid for child in psutil.Process(pid).children(recursive=True)}


@pytest.fixture(params=["fork", "paddle"])
def warm(request, gpu_machine, survivors):
    before = descendants()
    with open_launcher("gpu", request.param) as launcher:
        launcher.warm()
        yield launcher
        started = descendants() - before
    assert survivors(started) == []


def test_only_servers_outlive_a_job_and_the_next_may_get_other_gpus(warm, job, gpu_machine):
    first = warm.run(job("surroundings"))
    servers = {rank["server"] for rank in first}
    assert not any(descendants(server) for server in servers)
    with locks.borrow(gpu_machine[:2], 2):
        second = warm.run(job("surroundings"))
    assert {rank["server"] for rank in second} == servers
    assert second[0]["environment"]["CUDA_VISIBLE_DEVICES"] == ",".join(gpu_machine[2:])
    assert [rank["device"] for rank in second] == ["gpu:0", "gpu:1"]


def test_a_server_that_died_between_jobs_is_replaced(warm, job, survivors):
    server = warm.run(job("surroundings"))[0]["server"]
    os.kill(server, signal.SIGKILL)
    survivors([server])
    assert warm.run(job("echo")) == [[0, None], [1, None]]
