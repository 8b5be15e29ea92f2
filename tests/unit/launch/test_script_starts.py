"""The ways in which a script starts, and those that CPU ranks cannot serve."""

import re

import pytest

from ampcheck.cli import main
from ampcheck.cpu_half import gaps
from ampcheck.launch import Job
from ampcheck.launch.spawn_search import may_spawn

SPAWNING = """
import ctypes, multiprocessing, os, random, sys, time
import paddle
from . import NAME
STATE = "fresh"

def worker(word, queue):
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    print(word, NAME, rank, sys.argv[1:], STATE, os.environ["SET_BY_PARENT"])
    time.sleep(0.3 * rank)
    os.mkdir(f"done{rank}")
    queue.put(rank)
    return paddle.rand([]).item(), random.random()

if __name__ == "__main__":
    os.rename("best", "backup")
    STATE = os.environ["SET_BY_PARENT"] = "parent"
    paddle.seed(0), random.seed(0)
    queue, gpus = multiprocessing.get_context("spawn").Queue(), len(paddle.static.cuda_places())
    workers = paddle.distributed.spawn(worker, ("hello", queue), nprocs=gpus)
    first, second = (results.get() for results in workers.return_queues)
    print("draws", len({*first, *second}), "queued", sorted([queue.get(), queue.get()]))
    os.rename("done1", "best")
    ctypes.CDLL("libcudart.so.0")
"""
TRAINS_TWICE = """
import sys, paddle

def train():
    network = paddle.nn.Linear(2, 1)
    optimizer = paddle.optimizer.SGD(parameters=network.parameters())
    network(paddle.ones([2, 2])).sum().backward()
    optimizer.step()

if __name__ == "__main__":
    for part in sys.argv[1:]:
        train() if part == "train" else paddle.distributed.spawn(train, nprocs=1)
"""
# This stands in for Paddle, whose import would take most of the time.
FAKE_PADDLE = """
import sys, types
class Tensor:
    def backward(self): pass
grad, autograd, static = Tensor.backward, Tensor(), types.SimpleNamespace()
distributed = sys.modules["paddle.distributed"] = types.ModuleType("paddle.distributed")
distributed.spawn = lambda: None
"""
FAKE_SPAWNING = """
import os, signal, socket, sys, time
import paddle
RANK = int(os.environ["PADDLE_TRAINER_ID"])

def say(word):
    os.write(1, b"%s %d\\n" % (word.encode(), RANK))

def spawn(**options):
    return paddle.distributed.spawn(worker, **options)

def worker():
    {worker}
    say("worker")

if __name__ == "__main__":
    say("before")
    {main}
    say("after")
"""
FORMS_GROUP = (
    "store = RANK or socket.create_server(('127.0.0.1', int(os.environ['PADDLE_MASTER'][10:]))); "
    "time.sleep(0.5)"
)
EVERY_RANK = ["after 0", "after 1", "before 0", "before 1"]


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(["launch", "--device=cpu", *words]), *capsys.readouterr())


@pytest.fixture
def launch_fake(launch, tmp_path, monkeypatch):
    """Return the exit status, the sorted lines that the script printed, and the notices."""
    (tmp_path / "paddle.py").write_text(FAKE_PADDLE)
    monkeypatch.setattr("ampcheck.cli.launch.Job", not_emulating)

    def run(main="spawn()", worker="pass", *options):
        (tmp_path / "train.py").write_text(FAKE_SPAWNING.format(main=main, worker=worker))
        status, output, notices = launch(*options, "train.py")
        return status, sorted(re.findall(r"\] (\w+ \d)$", output, re.MULTILINE)), notices

    return run


def not_emulating(target, payload, *arguments, **options):
    return Job(target, payload | {"emulate": False}, *arguments, **options)


def test_a_module_spawns_fresh_workers_and_a_missing_feature_is_not_its_crash(launch, tmp_path):
    (package := tmp_path / "project").mkdir()
    (package / "__init__.py").write_text("NAME = 'project'")
    (package / "train.py").write_text(SPAWNING)
    (tmp_path / "best").write_text("weights")
    status, output, notices = launch("-m", "project.train", "-n", "5")
    for rank in range(2):
        assert output.count(f"[rank {rank}] hello project {rank} ['-n', '5'] fresh parent") == 1
    assert output.count("draws 4 queued [0, 1]") == 1
    assert ((tmp_path / "backup").read_text(), (tmp_path / "best").is_dir()) == ("weights", True)
    assert status == 2
    assert "The emulation is the cause" in notices
    assert "train.py:25" in notices


@pytest.mark.parametrize(
    ("main", "lines"),
    [
        ("spawn()", ["after 0", "before 0", "worker 0", "worker 1"]),
        ("spawn(join=False)", ["after 0", "before 0", "worker 0", "worker 1"]),
        ("paddle.Tensor().backward()", EVERY_RANK),
        (FORMS_GROUP, EVERY_RANK),
        ("pass", ["after 0", "before 0"]),
    ],
)
def test_a_script_that_may_spawn_runs_on_every_rank_only_if_it_trains_itself(
    launch_fake, main, lines
):
    assert launch_fake(main)[:2] == (0, lines)


@pytest.mark.parametrize(
    ("main", "worker", "status", "words"),
    [
        ("spawn()", "RANK or sys.exit(7)", 7, "rank 0"),
        ("spawn()", "RANK and sys.exit(7)", 7, "rank 1"),
        ("spawn()", "RANK or os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 0"),
        ("spawn()", "1 / RANK", 1, "ZeroDivisionError"),
        ("spawn(); sys.exit(5)", "pass", 5, "rank 0"),
        ("sys.exit(5)", "pass", 5, "rank 0"),
        ("spawn(nprocs=4)", "pass", 2, "Give -n 4"),
        ("spawn(); spawn()", "pass", 2, "calls spawn twice"),
        ("spawn()", "spawn()", 2, "only under `if __name__"),
        ("paddle.Tensor().backward(); spawn()", "pass", 2, "computed gradients"),
    ],
)
def test_a_failure_of_a_worker_or_the_parent_ends_the_script(
    launch_fake, main, worker, status, words
):
    found, lines, notices = launch_fake(main, worker)
    assert (found, words in notices, "after 0" in lines) == (status, True, False)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (("spawn", "train"), "after it has called spawn"),
        pytest.param(("train", "spawn"), "computed gradients", marks=pytest.mark.nightly),
    ],
)
def test_a_training_beside_spawn_is_refused(command, tmp_path, parts, words):
    (tmp_path / "train.py").write_text(TRAINS_TWICE)
    done = command("check", "-n", 1, "--device", "cpu", "train.py", *parts)
    assert (done.returncode, words in done.stderr) == (2, True)


def test_a_hang_shows_the_stack_of_the_first_worker(launch_fake):
    status, _, notices = launch_fake("spawn()", "RANK or time.sleep(99)", "--stall-seconds", "2")
    assert (status, "in worker" in notices) == (1, True)


@pytest.mark.parametrize(
    ("helper", "expected"),
    [
        ("import paddle.distributed as d\nd.spawn(work)", True),
        ("from paddle import distributed\ndistributed.spawn(work)", True),
        ("from paddle.distributed import (\n    fleet,\n    spawn,\n)", True),
        ("import paddle.distributed as d\n# d.spawn(work)\nrng.spawn(2)", False),
        ("import paddle.distributed\nmultiprocessing.get_context('spawn')", False),
    ],
)
def test_spawn_is_found_in_the_modules_that_a_script_imports(tmp_path, helper, expected):
    for folder in "tools", "library":
        (tmp_path / folder).mkdir()
    (script := tmp_path / "tools/train.py").write_text("def main():\n    import os, library.run")
    (tmp_path / "library/run.py").write_text("from . import run, helper as other")
    (tmp_path / "library/helper.py").write_text(helper)
    assert may_spawn(str(script), is_module=False) == expected


@pytest.mark.parametrize(
    ("module", "words"),
    [("nowhere.train", "cannot run -m nowhere.train"), ("paddle.distributed.launch", "-n N")],
)
def test_a_wrong_module_is_a_usage_error(launch, module, words):
    status, output, notices = launch("-n", "1", "-m", module)
    assert (status, words in notices, "Traceback" in output) == (2, True, False)


@pytest.mark.parametrize(
    ("error", "is_gap"),
    [
        (RuntimeError("(NotFound) The kernel `fused_moe` is not registered."), True),
        (OSError("libcudart.so.12: cannot open shared object file"), True),
        (FileNotFoundError(2, "No such file or directory", "nvidia-smi"), True),
        (RuntimeError("of kernel `mean` is not registered. Selected wrong DataType `bool`"), False),
        (ValueError("PaddlePaddle is not compiled with XPU"), False),
        (FileNotFoundError(2, "No such file or directory", "gpu.yaml"), False),
    ],
)
def test_only_what_a_gpu_would_cure_is_blamed_on_the_emulation(error, is_gap):
    exit_request = SystemExit(1)
    exit_request.__context__ = error
    assert bool(gaps.behind(error)) == bool(gaps.behind(exit_request)) == is_gap
