"""`ampcheck launch`. A script that does not import Paddle costs next to nothing."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from ampcheck.cli import main
from ampcheck.cli.launch import _LinePrinter
from ampcheck.launch import stalls

PRELUDE = "import os, sys, time\nrank = int(os.environ['PADDLE_TRAINER_ID'])\n"


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "我的 script.py"
        path.write_text(PRELUDE + textwrap.dedent(body))
        return str(path)

    return write


@pytest.fixture
def launch(script, capsys):
    def run(body, *options, arguments=(), device="cpu"):
        status = main(["launch", f"--device={device}", *options, script(body), *arguments])
        captured = capsys.readouterr()
        return status, sorted(captured.out.splitlines()), captured.err

    return run


def test_a_gpu_script_runs_on_cpu_ranks_in_half_precision(launch):
    status, lines, notices = launch(
        """
        os.environ["FLAGS_check_nan_inf"] = "1"
        import paddle.distributed as dist
        import paddle

        paddle.set_device(f"gpu:{os.environ['FLAGS_selected_gpus']}")
        paddle.seed(0)
        paddle.set_flags({"FLAGS_cudnn_deterministic": True})
        assert paddle.device.cuda.get_device_capability()[0] >= 8
        assert paddle.get_flags("FLAGS_check_nan_inf") == {"FLAGS_check_nan_inf": True}
        # As in Paddle's own tests, which never form a group themselves.
        mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
        rows = dist.shard_tensor(paddle.ones([4, 2]), mesh, [dist.Shard(0)])
        with paddle.amp.auto_cast():
            product = paddle.matmul(rows, rows, transpose_x=True)
        assert product.dtype == paddle.float16
        assert product.numpy().tolist() == [[4, 4], [4, 4]]

        dist.init_parallel_env()
        for dtype in ("float16", "bfloat16"):
            x = paddle.to_tensor([2048.0 if rank else 1.0]).astype(dtype)
            dist.all_reduce(x, group=dist.new_group([0, 1]))
            print("sum", dtype, x.astype("float32").item())
        """
    )
    assert status == 0, lines
    assert [line for line in lines if " sum " in line] == [
        f"[rank {rank}] sum {dtype} 2048.0"  # 2049 is neither an fp16 nor a bf16 number
        for rank in (0, 1)
        for dtype in ("bfloat16", "float16")
    ]
    assert notices == "ampcheck: emulating 2 GPUs on CPU ranks\n"


def test_a_script_runs_as_main_with_its_arguments_and_neighbours(launch, tmp_path):
    (tmp_path / "neighbour.py").write_text("WORD = 'near'")
    body = "import neighbour; print(__name__, neighbour.WORD, sys.argv[1:], end='')"
    logs = tmp_path / "logs"
    status, lines, _ = launch(body, "-n3", f"--log-dir={logs}", arguments=["-n", "a b", "--help"])
    said = "__main__ near ['-n', 'a b', '--help']"
    assert (status, lines) == (0, [f"[rank {rank}] {said}" for rank in range(3)])
    assert (logs / "rank2.log").read_text() == said


def test_a_script_ends_as_under_python(launch, tmp_path):
    status, lines, _ = launch(
        f"""
        import atexit, threading
        atexit.register(print, "at exit")
        threading.Timer(0.1, print, ["thread"]).start()
        sys.kept_open = open({str(tmp_path / "unclosed")!r}, "w")
        sys.kept_open.write("saved")
        """,
        "-n1",
    )
    assert (status, lines) == (0, ["[rank 0] at exit", "[rank 0] thread"])
    assert (tmp_path / "unclosed").read_text() == "saved"


@pytest.mark.parametrize(
    ("ending", "status", "notice", "line"),
    [
        ("sys.exit(7)", 7, "rank 1 exited with status 7", None),
        ("sys.exit('bad data')", 1, "rank 1 exited with status 1", "bad data"),
        ("1 / 0", 1, "rank 1 raised ZeroDivisionError", "Traceback (most recent call last):"),
        ("os.kill(os.getpid(), 15)", 143, "rank 1 was killed by SIGTERM", None),
    ],
)
def test_the_exit_status_is_that_of_the_first_failure(launch, ending, status, notice, line):
    got, lines, notices = launch(f"if rank == 1: {ending}\ntime.sleep(3600)")
    assert got == status
    assert notices.splitlines()[-1].startswith(f"ampcheck: {notice}")
    assert f"[rank 1] {line}" in lines if line else not lines
    assert not any("runpy" in line for line in lines)


def test_a_rank_may_leave_early_with_status_0(launch):
    body = "if rank == 0: sys.exit()\nif rank == 1: os._exit(0)\ntime.sleep(0.3); print('late')"
    assert launch(body, "-n3")[:2] == (0, ["[rank 2] late"])


def test_a_stall_limit_shows_the_stacks(launch):
    status, lines, notices = launch("time.sleep(3600)", "--stall-seconds=0.3")
    assert (status, lines) == (1, [])
    assert "ranks 0, 1 hung" in notices
    assert 'script.py", line 3, in <module>' in notices


@pytest.fixture
def impatience(monkeypatch):
    monkeypatch.setattr(stalls, "DEFAULT_STALL_SECONDS", 0.3)


def test_by_default_ranks_that_wait_for_a_finished_one_have_hung(launch, impatience):
    status, _, notices = launch(
        """
        import paddle
        paddle.distributed.init_parallel_env()
        if rank == 0:
            paddle.distributed.all_reduce(paddle.ones([1]))
        """
    )
    assert status == 1
    assert "rank 0 hung" in notices
    assert "in all_reduce" in notices
    assert "rank 1 had finished" in notices


def test_by_default_a_rank_may_sleep_while_the_others_wait_for_it(launch, impatience):
    status, lines, _ = launch(
        """
        import paddle
        paddle.distributed.init_parallel_env()
        time.sleep(1.5 * rank)
        paddle.distributed.barrier()
        time.sleep(1 - rank)
        print("done")
        """
    )
    assert (status, [line for line in lines if "done" in line]) == (
        0,
        ["[rank 0] done", "[rank 1] done"],
    )


@pytest.mark.parametrize("kind", ["fork", "paddle"])
def test_enough_gpus_are_used_with_the_users_own_settings(launch, gpu_machine, kind):
    body = "print(os.environ['CUDA_VISIBLE_DEVICES'], 'NVIDIA_TF32_OVERRIDE' in os.environ)"
    said = f"{','.join(gpu_machine[:2])} False"
    assert launch(body, f"--launcher={kind}", device="auto") == (
        0,
        [f"[rank 0] {said}", f"[rank 1] {said}"],
        "",
    )


def test_too_few_gpus_are_emulated_unless_asked_for(launch, gpu_machine, monkeypatch):
    monkeypatch.setattr("ampcheck.cpu_half.build_library", lambda: None)  # the stand-in has no C++
    assert launch("", "-n5", device="auto") == (0, [], "ampcheck: emulating 5 GPUs on CPU ranks\n")
    assert launch("", "-n5", device="gpu") == (
        2,
        [],
        "ampcheck: needs 5 GPUs, and this machine shows 4\n",
    )


def test_bad_usage_is_refused_in_one_line(launch, capsys):
    assert launch("", "-n1000") == (2, [], "ampcheck: ranks=1000 must be from 1 to 64\n")
    assert main(["launch", "no-such.py"]) == 2
    assert capsys.readouterr().err == "ampcheck: there is no script no-such.py\n"


def test_output_is_streamed_and_ctrl_c_ends_every_rank(script, survivors):
    path = script("print(os.getpid()); time.sleep(3600)")
    with subprocess.Popen(
        [sys.executable, "-m", "ampcheck", "launch", "--device=cpu", path],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a CI may ignore it
    ) as command:
        try:
            pids = [int(command.stdout.readline().split()[-1]) for _ in range(2)]
        finally:
            os.killpg(command.pid, signal.SIGINT)
        assert b"Traceback" not in command.stderr.read()
    assert command.returncode == 130
    assert survivors(pids, seconds=0) == []


def test_lines_are_kept_whole_whatever_their_ends(capsysbinary):
    printer = _LinePrinter()
    for rank, data in [
        (0, b"a"),
        (1, b"\xff\r"),
        (0, b"b\n10%\r20%"),
        (1, b"\n"),
        (1, b"x" * 70_000),
    ]:
        printer.write(rank, data)
    printer.finish()
    assert capsysbinary.readouterr().out.split(b"\n") == [
        b"[rank 0] ab",
        b"[rank 0] 10%",
        b"[rank 1] \xff",
        b"[rank 1] " + b"x" * 70_000,
        b"[rank 0] 20%",
        b"",
    ]
