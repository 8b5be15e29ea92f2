"""Each failure is caused, on real CPU ranks where their peers' reaction matters."""

import os
import re
import signal
import threading
from pathlib import Path

import pytest

from ampcheck.errors import SetupError, UsageError
from ampcheck.files import cache_dir
from ampcheck.launch import RankFailure, open_launcher, stacks, watch


def failure_from_ranks(launcher, job):
    with pytest.raises(RankFailure) as caught:
        launcher.run(job)
    return caught.value


@pytest.fixture
def quick_launcher(gpu_machine):
    """A launcher for this test alone, on the stand-in Paddle."""
    with open_launcher("gpu", "fork") as opened:
        yield opened


def test_a_rank_that_raises_is_named_with_its_traceback(launcher, job, tmp_path):
    failure = failure_from_ranks(launcher, job("fail_beside_collective", "raise", ranks=3))
    assert (failure.kind, failure.ranks) == ("raised", (1,))
    assert failure.summary == "rank 1 raised KeyError: 'no such weight'"
    assert "in go_wrong" in failure.details
    assert failure.facts == {
        "exception": "KeyError",
        "module": "targets",
        "function": "go_wrong",
        "stack": "targets:fail_beside_collective targets:go_wrong",
    }
    assert "rank.py" not in failure.details
    assert failure.details in (tmp_path / "logs" / "rank1.log").read_text()
    assert launcher.run(job("add_ranks")) == [3, 3]


@pytest.mark.parametrize(
    ("how", "summary", "status", "detail"),
    [
        ("segfault", "was killed by SIGSEGV", 139, "in go_wrong"),
        ("abort", "was killed by SIGABRT", 134, "in go_wrong"),
        ("kill", "was killed by SIGKILL", 137, ""),
        ("exit", "exited with status 3", 3, ""),
    ],
)
def test_a_rank_that_dies_is_the_cause_and_not_its_peers(
    launcher, job, how, summary, status, detail
):
    failure = failure_from_ranks(launcher, job("fail_beside_collective", how, ranks=4))
    assert (failure.kind, failure.ranks, failure.exit_status) == ("died", (1,), status)
    assert failure.summary.startswith(f"rank 1 {summary}")
    assert detail in failure.details
    assert not re.search("gloo|closed by peer", str(failure), re.IGNORECASE)


def test_a_segfault_leads_with_the_users_own_line(launcher, job):
    failure = failure_from_ranks(launcher, job("go_wrong", "segfault", 1))
    heading, place, source, *_ = failure.details.splitlines()
    assert heading == "The last line of your own code:"
    assert re.search(r'targets.py", line \d+, in go_wrong', place)
    assert source.strip() == "ctypes.string_at(0)"
    assert (failure.facts["signal"], failure.facts["module"]) == ("SIGSEGV", "ctypes")


def test_a_cpp_stack_is_shown_without_arguments_or_repeats():
    frames = ["main()", *["rnn_ad_func(std::vector<int> const&)"] * 90, "void egr::build<T>(int)"]
    output = "C++ Traceback\n" + "".join(f"{n}   {text}\n" for n, text in enumerate(frames))
    assert stacks.cpp_calls(output) == ["main", "rnn_ad_func (90 times)", "egr::build"]


def test_ranks_that_wait_for_one_another_are_stopped_before_the_limit(launcher, job):
    failure = failure_from_ranks(launcher, job("receive_first", stall_seconds=3600))
    assert failure.kind == "hung"
    assert "every rank is waiting for another" in failure.summary


def test_a_deadlock_shows_who_waits_where_and_the_next_job_runs(launcher, job):
    failure = failure_from_ranks(
        launcher, job("fail_beside_collective", "sleep", 3, stall_seconds=1)
    )
    assert (failure.kind, failure.ranks) == ("hung", (0, 1, 2))
    assert "no rank made progress or used the CPU for 1 s" in failure.summary
    waiting, sleeping = failure.details.split("rank 1 waited")
    assert waiting.startswith("ranks 0, 2 waited")
    assert "in all_reduce" in waiting
    assert "in sleep_for_ever" in sleeping
    assert failure.facts["module"].startswith("paddle.distributed.")
    assert "targets:sleep_for_ever" in failure.facts["stack"]
    assert "server.py" not in failure.details
    assert launcher.run(job("add_ranks")) == [3, 3]


def test_a_slow_rank_is_no_deadlock(launcher, job):
    assert launcher.run(job("compute_then_add", 1.5, stall_seconds=0.4)) == [3, 3]


def test_a_rank_that_waits_for_a_busy_child_is_no_deadlock(launcher, job):
    if not Path(f"/proc/self/task/{os.getpid()}/children").exists():
        pytest.skip("this kernel does not list a process's children")
    assert launcher.run(job("wait_for_busy_child", 1.2, 1, stall_seconds=0.4)) == [0]


def test_heartbeats_keep_an_idle_rank_alive_and_carry_notes(launcher, job):
    notes = []
    launcher.run(job("doze_and_beat", 15, 1, stall_seconds=0.8, on_progress=notes.append))
    assert notes == ["beat 0", "beat 1"]


def test_a_spinning_rank_is_stopped_at_the_cpu_time_limit(launcher, job):
    failure = failure_from_ranks(launcher, job("fail_by_rank", [None, "spin"], stall_seconds=0.05))
    assert (failure.kind, failure.ranks) == ("hung", (1,))
    assert "no progress in 1.5 s of CPU time" in failure.summary
    assert "rank 0 had finished" in failure.details
    assert "in go_wrong" in failure.details


def test_a_timeout_in_a_collective_is_a_hang_of_the_others(launcher, job, monkeypatch):
    monkeypatch.setattr(watch, "_SECONDS_FOR_CAUSE", 0.2)
    failure = failure_from_ranks(launcher, job("fail_by_rank", ["timeout", "sleep"]))
    assert failure.summary == "ranks 0, 1 hung: rank 0 gave up waiting for the others"
    assert "rank 0 gave up waiting:\nTraceback" in failure.details
    assert "rank 1 waited at" in failure.details


def test_a_timeout_with_no_other_cause_is_itself_the_failure(launcher, job):
    failure = failure_from_ranks(launcher, job("fail_by_rank", ["timeout", None]))
    assert (failure.kind, failure.ranks) == ("raised", (0,))


def test_the_summary_skips_paddles_cpp_traceback(launcher, job):
    failure = failure_from_ranks(launcher, job("go_wrong", "long", 1))
    assert failure.summary == "rank 0 raised RuntimeError: bad shape"
    assert failure.facts["origin"] == "dense_tensor.cc"
    assert (
        failure_from_ranks(launcher, job("go_wrong", "in backward", 1)).summary == failure.summary
    )


@pytest.mark.parametrize("kind", [UsageError, SetupError])
def test_bad_input_found_in_a_rank_comes_back_as_its_message(launcher, job, kind):
    with pytest.raises(kind, match=r"^a message for the user$"):
        launcher.run(job("go_wrong", kind.__name__))


def test_results_are_never_pickled(launcher, job):
    assert (
        "cannot encode a object"
        in failure_from_ranks(launcher, job("unencodable", ranks=1)).summary
    )


def test_a_failed_job_leaves_no_process(launcher, job, survivors):
    notes = []
    failure_from_ranks(launcher, job("leave_a_child", "kill", 1, on_progress=notes.append))
    assert survivors([int(pid) for pid in notes[0].split()]) == []


def test_a_server_that_died_between_jobs_is_replaced(quick_launcher, job):
    (first,) = quick_launcher.run(job("surroundings", ranks=1))
    os.kill(first["server"], signal.SIGKILL)
    (second,) = quick_launcher.run(job("surroundings", ranks=1))
    assert second["server"] != first["server"]


def test_a_server_that_dies_in_a_job_fails_only_that_job(quick_launcher, job, survivors):
    notes = []
    failure = failure_from_ranks(
        quick_launcher, job("leave_a_child", "server", 1, on_progress=notes.append)
    )
    assert failure.summary.startswith("the process that started the ranks died")
    assert survivors([int(pid) for pid in notes[0].split()]) == []
    assert quick_launcher.run(job("echo", "x", 1)) == [[0, "x"]]


def test_a_full_disk_is_one_clear_message(quick_launcher, job, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "rank1.log").symlink_to("/dev/full")
    with pytest.raises(SetupError, match=r"cannot write .*rank1\.log: No space left on device"):
        quick_launcher.run(job("echo"))
    assert len(quick_launcher.run(job("echo", log_dir=tmp_path / "elsewhere"))) == 2


def test_a_log_folder_that_cannot_be_made_is_one_clear_message(quick_launcher, job, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"cannot write .*rank0\.log: Not a directory"):
        quick_launcher.run(job("echo", log_dir=tmp_path / "file" / "logs"))


def test_a_missing_compiler_is_one_clear_message(job, tmp_path, monkeypatch):
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(tmp_path / "cold"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with (
        open_launcher("cpu") as cold,
        pytest.raises(SetupError, match="no-such-compiler") as caught,
    ):
        cold.run(job("echo"))
    assert "Traceback" not in str(caught.value)


def test_a_server_that_cannot_start_shows_its_last_output(
    quick_launcher, job, tmp_path, monkeypatch
):
    (tmp_path / "msgpack.py").write_text("raise SystemExit('this install is damaged')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SetupError, match=r"(?s)exited with status 1.*this install is damaged"):
        quick_launcher.run(job("echo"))


def test_a_paddle_that_cannot_be_imported_is_one_clear_message(job, tmp_path, monkeypatch):
    (tmp_path / "httpx.py").write_text("raise ImportError('httpx is damaged')")
    monkeypatch.syspath_prepend(tmp_path)
    message = "^Paddle cannot be imported: ImportError: httpx is damaged\nFix that"
    with open_launcher("cpu") as broken, pytest.raises(SetupError, match=message):
        broken.run(job("echo"))


def test_two_launchers_run_at_once_though_one_cannot_write_its_home(
    launcher, job, tmp_path, monkeypatch
):
    launcher.run(job("echo", ranks=1))
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(cache_dir()))
    monkeypatch.setenv("HOME", "/proc/nobody")  # not even root can write there
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    outcomes = {}

    def run_many(name, one):
        outcomes[name] = [one.run(job("add_ranks", log_dir=tmp_path / name)) for _ in range(5)]

    with open_launcher("cpu") as second:
        second.run(job("echo", ranks=1))
        thread = threading.Thread(target=run_many, args=("first", launcher))
        thread.start()
        run_many("second", second)
        thread.join()
    assert outcomes == {"first": [[3, 3]] * 5, "second": [[3, 3]] * 5}
