"""Folders, pipes, and files that are huge or no logs at all."""

import gzip
import io
import subprocess
import sys
import tempfile
import tracemalloc

import pytest

from ampcheck.errors import SetupError, UsageError
from ampcheck.logs.curve import Curve
from ampcheck.logs.reader import read_curve
from ampcheck.logs.source import LINE_LIMIT


def log(*losses):
    return "".join(f"loss: {loss}, global_step: {step}\n" for step, loss in enumerate(losses, 1))


@pytest.mark.parametrize("name", ["workerlog.{}", "log/workerlog.{}", "rank{}.log"])
def test_a_launch_gives_its_lowest_rank_with_a_loss(save, tmp_path, name):
    for rank, text in {0: "", 1: log(0.0, 0.0), 2: log(5, 4), 3: log(5, 4), 10: log(5)}.items():
        save(text, name.format(rank))
    save(log(9), "default.log")
    curve = read_curve(tmp_path)
    assert list(curve) == [(1, 5), (2, 4)]
    last = name.format(10).removeprefix("log/")
    assert curve.notices == [f"reading {name.format(2)}; the curve differs in {last!r}"]


def test_a_nan_on_any_rank_shows(save, tmp_path):
    save(log(5, 4), "workerlog.0")
    save(log(5, "inf"), "workerlog.1")
    assert list(read_curve(tmp_path)) == [(1, 5), (2, float("inf"))]


def test_a_trainers_folder_gives_its_latest_state(save, tmp_path):
    for step in (9, 10):
        save(
            f'{{"log_history": [{{"step": {step}, "loss": 1}}]}}',
            f"checkpoint-{step}/trainer_state.json",
        )
    assert list(read_curve(tmp_path)) == [(10, 1)]


def test_the_content_decides_the_compression(save):
    assert list(read_curve(save(log(5), "unpacked-by-the-browser.gz"))) == [(1, 5)]


def test_other_folders(save, tmp_path):
    with pytest.raises(UsageError, match=r"holds no workerlog\.N"):
        read_curve(tmp_path)
    save(log(5), "a.log")
    assert list(read_curve(tmp_path)) == [(1, 5)]
    save(log(5), "b.log")
    with pytest.raises(UsageError, match=r"one of its files: 'a\.log', 'b\.log'"):
        read_curve(tmp_path)
    save("Traceback", "workerlog.0")
    with pytest.raises(UsageError, match=r"no training loss found in 'workerlog\.0'"):
        read_curve(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "the file is empty"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (bytes(23) + b"brain.Event:2", "a TensorBoard event file"),
        (bytes(range(256)), "a binary file"),
        (gzip.compress(b"step,loss\n1,2\n")[:-9], "cannot be read"),
        (gzip.compress(b"")[:10] + b"\xff" * 99, "cannot be read"),
        (
            gzip.compress(b'{"rows": [\n' + b'{"step": 1, "loss": 2},\n' * 9999)[:-9],
            "cannot be read",
        ),
        (None, "cannot be read: No such file"),
    ],
    ids=["empty", "xlsx", "events", "binary", "cut-gzip", "bad-gzip", "cut-gzip-json", "missing"],
)
def test_an_unusable_file_is_named(command, save, content, message):
    status, out, err = command("curve", save(content) if content else "log")
    assert (status, out) == (2, "")
    assert "log: " in err
    assert message in err


class Endless(io.RawIOBase):
    def __init__(self, start):
        self.start, self.given = start, 0

    def readable(self):
        return True

    def readinto(self, buffer):
        buffer[:], self.start = (self.start + b"x" * len(buffer))[: len(buffer)], b""
        self.given += len(buffer)
        return len(buffer)


@pytest.mark.parametrize("start", [b"", b"step: 1 loss: 2\n", b"step,loss\n1,", b'{"loss": "'])
def test_an_endless_line_is_refused_at_the_limit(command, monkeypatch, start):
    monkeypatch.setattr(sys, "stdin", type("Input", (), {"buffer": Endless(start)}))
    status, _, err = command("curve", "-")
    assert status == 2
    assert f"longer than the limit of {LINE_LIMIT} characters" in err
    assert sys.stdin.buffer.given < 4 * LINE_LIMIT


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr("ampcheck.logs.curve.POINTS_IN_MEMORY", 4)


def test_a_curve_on_disk_is_rewound_and_merged(shown, little_memory):
    rows = [*((0, s, 1) for s in range(20)), *((0, s, 2) for s in range(6, 15)), (1, 7, "nan")]
    text = "".join(f"[rank{rank}] step {step} loss {loss}\n" for rank, step, loss in rows)
    assert shown(text) == " ".join(f"{s}:{'nan' if s == 7 else 1 + (s > 5)}" for s in range(15))


def test_a_long_curve_stays_out_of_memory(save, little_memory):
    def held(steps):
        path = save("step,loss\n" + "".join(f"{step},1.5\n" for step in range(steps)))
        tracemalloc.start()
        try:
            assert len(read_curve(path)) == steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert held(1100) + 30_000 > held(4500)


def test_no_room_for_a_long_curve(little_memory, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    curve = Curve()
    with pytest.raises(SetupError, match="TMPDIR"):
        [curve.append(step, 1.0) for step in range(5)]


def test_neither_command_loads_paddle_and_curve_loads_no_numpy(save):
    script = (
        "import sys; from ampcheck.cli import main; log = sys.argv[1];"
        "assert main(['curve', log]) == 0 and 'numpy' not in sys.modules;"
        "assert main(['compare', log, log]) == 0;"
        "assert not {'paddle', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, save(log(5, 4, 3))]).returncode == 0
