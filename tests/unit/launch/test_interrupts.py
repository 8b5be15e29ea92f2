"""However a process that uses a launcher ends, nothing of its job is left."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from ampcheck.launch import open_launcher

PARENT = """
import signal, sys
from ampcheck.launch import Job, open_launcher
signal.signal(signal.SIGINT, signal.default_int_handler)  # a CI may start us with it ignored
device, kind, target = sys.argv[1:]
with open_launcher(device, kind) as launcher:
    launcher.run(Job(target, "sleep", 2, None, stall_seconds=3600, on_progress=print))
"""


def descendants(pid=None):
    return {child.pid for child in psutil.Process(pid).children(recursive=True)}


def end_parent_in_mid_job(device, kind, target, number, temporary):
    """Returns every process that the parent had started."""
    temporary.mkdir()
    with subprocess.Popen(
        [sys.executable, "-u", "-c", PARENT, device, kind, target],
        env=os.environ | {"TMPDIR": str(temporary)},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as parent:
        try:
            pids = [int(pid) for _ in range(2) for pid in parent.stdout.readline().split()]
            pids += [parent.pid, *descendants(parent.pid)]
        finally:
            os.killpg(parent.pid, number)  # to the group, as a terminal or a CI does
    assert parent.returncode == -number
    assert len(set(pids)) >= 5  # the parent, two ranks and a child of each
    return pids


@pytest.mark.parametrize("kind", ["fork", "paddle"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_process_file_or_gpu_is_left(gpu_machine, job, survivors, tmp_path, kind, name):
    target, number = job("leave_a_child").target, signal.Signals[name]
    pids = end_parent_in_mid_job("gpu", kind, target, number, tmp_path / "tmp")
    assert survivors(pids) == []
    assert list((tmp_path / "tmp").iterdir()) == []
    waits = []
    with open_launcher("gpu", "fork") as launcher:
        launcher.run(job("echo", ranks=len(gpu_machine), on_progress=waits.append))
    assert waits == []


def test_real_cpu_ranks_do_not_outlive_a_killed_parent(job, survivors, tmp_path):
    target = job("leave_a_child").target
    pids = end_parent_in_mid_job("cpu", "fork", target, signal.SIGKILL, tmp_path / "tmp")
    assert survivors(pids) == []
    assert list((tmp_path / "tmp").iterdir()) == []


def test_closing_does_not_wait_for_an_import_that_nobody_needs(survivors):
    before = descendants()
    with open_launcher("cpu") as launcher:
        launcher.warm()
        started = descendants() - before
    assert started
    assert survivors(started, seconds=0) == []
