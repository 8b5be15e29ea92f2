"""Jobs through paddle.distributed.launch, on one machine and on several."""

import dataclasses
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ampcheck.errors import AmpcheckError, SetupError, UsageError
from ampcheck.launch import Nodes, RankFailure, Unavailable, open_launcher, peers


@pytest.fixture
def on_machines(own_port):
    """Runs each job under a launcher of its own, and returns each one's results or error."""

    def run_one(device, job, nodes):
        try:
            with open_launcher(device, nodes=nodes) as launcher:
                return launcher.run(job)
        except AmpcheckError as error:
            return error

    def run(device, *jobs, before_joining=lambda: None):
        with ThreadPoolExecutor(len(jobs)) as pool:
            futures = []
            for rank, job in enumerate(jobs):
                nodes = Nodes(len(jobs), f"127.0.0.1:{own_port}", rank)
                futures.append(pool.submit(run_one, device, job, nodes))
                if rank == 0:
                    before_joining()
            return [future.result() for future in futures]

    return run


def test_paddles_launcher_gives_the_forked_ranks_losses(
    launcher, job, proxy, tmp_path, monkeypatch
):
    forked = launcher.run(job("train"))
    assert forked[0]["losses"][-1] < forked[0]["losses"][0] != forked[1]["losses"][0]
    folder = tmp_path / "工作 folder"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TMPDIR", str(folder))
    with open_launcher("cpu", "paddle") as other:
        assert other.run(job("train")) == forked
    assert forked[0]["proxy"] == proxy
    assert list(folder.iterdir()) == []


def test_two_machines_give_the_forked_ranks_losses(launcher, job, on_machines, proxy):
    forked = launcher.run(job("train"))
    assert on_machines("cpu", job("train"), job("train")) == [forked, forked]


@pytest.mark.parametrize(
    ("how", "summary"),
    [
        ("raise", "rank 1 raised KeyError"),
        ("segfault", "rank 1 was killed by SIGSEGV"),
        ("sleep", "rank 1 hung"),
    ],
)
def test_both_launchers_report_failures_in_the_same_way(gpu_machine, job, how, summary):
    with pytest.raises(RankFailure, match=summary) as caught:
        open_launcher().run(job("fail_by_rank", [None, how], stall_seconds=0.5))
    assert "in go_wrong" in caught.value.details


def test_a_failure_of_paddles_launcher_shows_its_last_output(gpu_machine, job, monkeypatch):
    monkeypatch.setenv("STAND_IN_LAUNCH_FAILS", "no such option")
    with pytest.raises(SetupError, match=r"(?s)launch exited with status 1.*no such option"):
        open_launcher().run(job("echo"))


def test_every_machine_gets_all_results_however_big(cuda_paddle, cards, job, on_machines):
    cards(*["A100"] * 6)
    payload = b"x" * (4 << 20)
    outcomes = on_machines("gpu", *[job("echo", payload, ranks=6)] * 3)
    assert outcomes == [[[rank, payload] for rank in range(6)]] * 3


def test_every_machine_learns_the_cause_of_a_failure(gpu_machine, job, on_machines):
    failing = job("fail_by_rank", ["sleep", "timeout", "abort"], ranks=3)
    for failure in on_machines("gpu", failing, failing, failing):
        assert (failure.ranks, failure.summary) == ((2,), "rank 2 was killed by SIGABRT")


def test_a_deadlock_across_machines_fails_on_each(gpu_machine, job, on_machines):
    stuck = job("fail_by_rank", ["sleep", "sleep"], stall_seconds=0.5)
    impatient, patient = on_machines("gpu", stuck, dataclasses.replace(stuck, stall_seconds=600))
    assert impatient.kind == patient.kind == "hung"
    assert "rank 0 waited at" in impatient.details
    assert patient.ranks == (0, 1)
    assert "rank 0 waited at" in patient.details


def test_a_slow_machine_is_no_deadlock_to_the_others(gpu_machine, job, on_machines, tmp_path):
    os.mkfifo(tmp_path / "marker")
    payload = {"marker": str(tmp_path / "marker"), "seconds": 3}
    slow = job("compute_while_peer_sleeps", payload, stall_seconds=1.5)
    assert on_machines("gpu", slow, slow) == [["done", 4]] * 2


def test_one_machines_refusal_reaches_the_others(gpu_machine, job, on_machines):
    fine, _ = on_machines("gpu", job("echo"), job("echo", log_dir=f"{__file__}/logs"))
    assert isinstance(fine, SetupError)
    assert str(fine).startswith("on machine 1: cannot write")


def test_a_launcher_that_disconnects_fails_the_job(gpu_machine, job, on_machines, monkeypatch):
    class Interrupted(BaseException):
        pass

    def leave(_):
        raise Interrupted

    outcomes = []
    tell = peers.Peers.send_failure
    monkeypatch.setattr(
        peers.Peers, "send_failure", lambda self, e: (outcomes.append(str(e)), tell(self, e))
    )
    stays = job("leave_a_child", "sleep", stall_seconds=600)
    with pytest.raises(Interrupted):
        on_machines("gpu", stays, dataclasses.replace(stays, on_progress=leave))
    assert outcomes[-1] == "the launcher on machine 1 has disconnected"


def test_machines_that_run_different_jobs_are_refused(gpu_machine, job, on_machines):
    for error in on_machines("gpu", job("echo", name="dp2"), job("echo", name="tp2")):
        assert isinstance(error, UsageError)
        assert "machine 0 runs dp2 on 2 ranks of 2 machines, and machine 1 runs tp2" in str(error)


def test_a_health_check_on_the_masters_port_is_ignored(gpu_machine, job, on_machines, own_port):
    def knock():
        for _ in range(600):
            with socket.socket() as caller:
                if caller.connect_ex(("127.0.0.1", own_port)) == 0:
                    return caller.sendall(b"GET / HTTP/1.0\r\n\r\n")
            time.sleep(0.1)

    outcomes = on_machines("gpu", job("echo"), job("echo"), before_joining=knock)
    assert outcomes == [[[0, None], [1, None]]] * 2


@pytest.mark.parametrize("rank", [0, 1])
def test_a_machine_that_never_connects_is_named(gpu_machine, job, own_port, monkeypatch, rank):
    monkeypatch.setattr(peers, "SECONDS_TO_CONNECT", 0.1)
    launcher = open_launcher(nodes=Nodes(2, f"127.0.0.1:{own_port}", rank))
    with pytest.raises(SetupError, match=f"machine {1 - rank} did not connect"):
        launcher.run(job("echo"))


def test_a_masters_port_that_is_taken_is_named(gpu_machine, job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        nodes = Nodes(2, f"127.0.0.1:{taken.getsockname()[1]}", 0)
        with pytest.raises(SetupError, match=r"cannot listen on master=.*already in use"):
            open_launcher(nodes=nodes).run(job("echo"))


def test_one_rank_runs_locally_and_an_uneven_job_is_skipped(gpu_machine, job, own_port):
    launcher = open_launcher(nodes=Nodes(2, f"127.0.0.1:{own_port}", 1))
    assert launcher.run(job("echo", ranks=1)) == [[0, None]]
    with pytest.raises(Unavailable, match="3 ranks do not divide among 2 machines"):
        launcher.run(job("echo", ranks=3))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((2, "localhost", 0), "must be HOST:PORT"),
        ((2, "localhost:99999", 0), "must be HOST:PORT"),
        ((0, "localhost:1", 0), "nnodes=0"),
        ((2, "localhost:1", 2), "rank=2 must be from 0 to 1"),
    ],
)
def test_wrong_nodes_are_named(fields, message):
    with pytest.raises(UsageError, match=message):
        Nodes(*fields)
