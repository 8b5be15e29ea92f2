"""A contained job sees what a real one would, and leaves every file as it was."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from ampcheck.errors import SetupError
from ampcheck.launch import Job, RankFailure, open_launcher

WRITERS = Path(__file__).with_name("writers.py")
_writers = runpy.run_path(str(WRITERS))
describe, make_files = _writers["describe"], _writers["make_files"]


@pytest.fixture(scope="module")
def run():
    with open_launcher("cpu") as launcher:

        def run(function, payload, writes_only=(), ranks=1, **options):
            options |= {"is_script": True, "writes_only": writes_only}
            return launcher.run(Job(f"{WRITERS}:{function}", payload, ranks, None, **options))

        yield run


@pytest.fixture
def root(tmp_path):
    make_files(tmp_path / "user")
    return tmp_path / "user"


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("function", ["in_every_way", "at_random"])
def test_a_job_sees_what_a_real_one_does_and_changes_nothing(run, root, function):
    before = describe(root, with_times=True)
    contained = run(function, str(root))
    assert describe(root, with_times=True) == before
    assert contained == run(function, str(root), writes_only=None)
    assert describe(root, with_times=True) != before


def test_ranks_share_a_view_that_ends_with_their_job(run, root, temporary):
    scratch, memory = root / "work/scratch", f"/dev/shm/test-{uuid.uuid4().hex}"
    scratch.mkdir()
    for _ in range(2):
        results = run("share", [str(root), str(scratch), memory], [str(scratch)], ranks=2)
        assert results == [[False, "shared", False]] * 2
    assert [path.read_text() for path in scratch.iterdir()] == ["kept"] * 2
    assert not os.path.exists(f"{memory}-0")
    assert not os.listdir(temporary)


def test_a_waiting_thread_is_not_disturbed_and_sees_the_first_write(run, root):
    assert run("wait_during_first_write", str(root)) == [[1, "new"]]


def test_a_crash_and_a_hang_are_reported_as_without_containment(run):
    with pytest.raises(RankFailure, match="killed by SIGABRT"):
        run("abort", None)
    with pytest.raises(RankFailure, match="in sleep_for_ever") as failure:
        run("sleep_for_ever", None, stall_seconds=0.3)
    assert failure.value.kind == "hung"


def test_a_slow_copy_is_not_a_hang(run, root, tmp_path, monkeypatch):
    (tmp_path / "cp").write_text(f'#!/bin/sh\nsleep 1\nexec {shutil.which("cp")} "$@"\n')
    (tmp_path / "cp").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert run("append_and_ignore_errors", str(root / "work/b"), stall_seconds=0.3) == [None]


def test_a_change_that_cannot_be_contained_stops_the_job(run, root):
    before = describe(root, with_times=True)
    with pytest.raises(SetupError, match=r"stopped before it could set .* flags of .*/work/b"):
        run("set_flags_and_ignore_errors", str(root / "work/b"))
    assert describe(root, with_times=True) == before


def test_a_copy_that_fails_stops_the_job(run, root, tmp_path, monkeypatch):
    (tmp_path / "cp").write_text("#!/bin/sh\necho No space left on device >&2\nexit 1\n")
    (tmp_path / "cp").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(SetupError, match=r"change .*/work/b.*No space left.*TMPDIR"):
        run("append_and_ignore_errors", str(root / "work/b"))
    assert (root / "work/b").read_text() == "the user's work/b"


@pytest.mark.parametrize("victim", ["launcher", "tracer"])
def test_nothing_is_lost_or_left_after_a_kill(run, root, tmp_path, temporary, victim):
    before, scratch = describe(root, with_times=True), tmp_path / "scratch"
    scratch.mkdir()
    code = (
        "import sys; from ampcheck.launch import Job, open_launcher; "
        "open_launcher('cpu').run(Job(sys.argv[1], sys.argv[2:], 1, None, is_script=True, "
        "writes_only=sys.argv[3:]))"
    )
    command = [sys.executable, "-c", code, f"{WRITERS}:destroy_and_wait", root, scratch]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            wait_until((scratch / "pids").exists)
            statuses = [
                Path(f"/proc/{pid}/status") for pid in (scratch / "pids").read_text().split()
            ]
            if victim == "tracer":
                os.kill(int(statuses[0].read_text().partition("TracerPid:")[2].split()[0]), 9)
                assert "contains writes was killed by SIGKILL" in launcher.communicate()[1]
        finally:
            launcher.kill()
    wait_until(lambda: not any(map(is_running, statuses)))
    if victim == "tracer":
        assert os.listdir(temporary)
        run("append_and_ignore_errors", str(root / "work/b"))  # the next job clears up
    wait_until(lambda: not os.listdir(temporary))
    assert describe(root, with_times=True) == before


def is_running(status):
    try:
        return "zombie" not in status.read_text()
    except OSError:
        return False


TRAINER = """
import os, sys
import numpy as np, paddle

assert open("b").read() == "the user's work/b" and not os.path.exists("weights.npy")
log = open("b", "w")
paddle.seed(0)
net = paddle.nn.Sequential(paddle.nn.Linear(8, 32), paddle.nn.GELU(), paddle.nn.Linear(32, 1))
optimizer = paddle.optimizer.AdamW(1e-2, parameters=net.parameters())

class Data(paddle.io.Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        print("worker", os.getpid(), file=sys.stderr)
        open("c/a", "w").close()
        return np.random.default_rng(index).normal(size=8).astype("float32")

for x in paddle.io.DataLoader(Data(), batch_size=32, num_workers=1):
    with paddle.amp.auto_cast(dtype="bfloat16"):
        loss = (net(x).astype("float32") - x[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    np.save("weights.npy", net[0].weight.numpy())
    paddle.save(net[0].weight, "a/a", use_binary_format=True)  # written by Paddle's C++
    assert os.path.getsize("a/a") > 1000 and not os.path.getsize("../outside/a")
"""


def test_check_leaves_a_trainers_files_and_no_shared_memory(root, tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    before, logs = describe(root, with_times=True), tmp_path / "logs"
    options = ["-n1", "--steps=8", f"--results={tmp_path / 'results'}", f"--log-dir={logs}"]
    command = [sys.executable, "-m", "ampcheck", "check", *options, tmp_path / "train.py"]
    done = subprocess.run(command, cwd=root / "work", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert describe(root, with_times=True) == before
    output = "".join(log.read_text() for log in logs.glob("*/rank0.log"))
    workers = set(re.findall(r"worker (\d+)", output))
    assert workers
    assert not [path for pid in workers for path in Path("/dev/shm").glob(f"paddle_{pid}_*")]
