"""Healthy jobs on real CPU ranks."""

import os
import sys

import numpy as np
import pytest

from ampcheck.errors import SetupError, UsageError
from ampcheck.launch import MAX_RANKS, Job, heartbeat, open_launcher

LOOPBACK = "0100007F"


@pytest.mark.parametrize("ranks", [2, 16])
def test_ranks_form_one_group(launcher, job, ranks):
    assert launcher.run(job("add_ranks", ranks=ranks)) == [ranks * (ranks + 1) / 2] * ranks


def test_payloads_and_results_may_be_big(launcher, job):
    weights = np.random.default_rng(0).normal(size=1 << 20)
    for rank, (number, echoed) in enumerate(launcher.run(job("echo", weights))):
        assert number == rank
        np.testing.assert_array_equal(echoed, weights)


def test_each_rank_has_a_log_that_starts_afresh(launcher, job, tmp_path):
    logs = tmp_path / "my 日志 folder"
    for _ in range(2):
        launcher.run(job("echo", log_dir=logs))
    for rank in (0, 1):
        text = (logs / f"rank{rank}.log").read_text()
        assert text.endswith(f"out of {rank}\nerr of {rank}\n")
        assert text.count("out of") == 1


def test_ranks_get_the_callers_current_folder_path_and_variables(
    launcher, job, tmp_path, monkeypatch
):
    monkeypatch.setenv("GONE_BY_THEN", "1")
    launcher.run(job("echo", ranks=1))
    folder = tmp_path / "模型 a b"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("SET_LATE", "值")
    monkeypatch.delenv("GONE_BY_THEN")
    (seen,) = launcher.run(job("surroundings", ranks=1))
    assert (seen["cwd"], seen["device"], seen["world"]) == (str(folder), "cpu", 1)
    assert str(folder) in seen["path"]
    assert seen["environment"]["SET_LATE"] == "值"
    assert "GONE_BY_THEN" not in seen["environment"]


def test_a_clusters_variables_and_proxies_do_not_mislead_ranks(launcher, job, monkeypatch, proxy):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "not a port")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "64")
    assert launcher.run(job("add_ranks")) == [3, 3]


def test_ranks_listen_on_loopback_only(launcher, job):
    assert {address for rank in launcher.run(job("listening")) for address in rank} == {LOOPBACK}


def test_the_caller_never_imports_paddle(launcher, job):
    launcher.run(job("echo", ranks=1))
    assert "paddle" not in sys.modules


def test_a_job_leaves_no_process_or_descriptor(launcher, job, survivors):
    launcher.run(job("echo", ranks=1))
    descriptors = len(os.listdir("/proc/self/fd"))
    notes = []
    launcher.run(job("leave_a_child", on_progress=notes.append))
    pids = [int(pid) for note in notes for pid in note.split()]
    assert len(pids) == 4
    assert survivors(pids) == []
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_heartbeat_does_nothing_outside_a_rank():
    assert heartbeat("step 1") is None


def test_a_target_may_be_a_module(launcher):
    assert launcher.run(Job("os.path:basename", "/a/b", 1, None)) == ["b"]


def test_a_missing_target_is_the_users_error(launcher, job):
    with pytest.raises(UsageError, match="defines no 'nothing'"):
        launcher.run(job("nothing"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ranks": 0}, UsageError, "ranks=0 must be from 1 to"),
        ({"ranks": MAX_RANKS + 1}, UsageError, f"from 1 to {MAX_RANKS}"),
        ({"stall_seconds": float("nan")}, UsageError, "stall_seconds=nan"),
        ({}, SetupError, "GB of memory"),
    ],
)
def test_oversized_jobs_are_refused_before_anything_starts(
    job, monkeypatch, options, error, message
):
    monkeypatch.setattr("ampcheck.launch.limits.FORKED_RANK_BYTES", 1 << 50)
    unused = open_launcher("cpu")
    with pytest.raises(error, match=message):
        unused.run(job("echo", **options))
    assert unused._server is None
