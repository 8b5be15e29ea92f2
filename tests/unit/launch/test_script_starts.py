"""The ways in which a script starts, and those that CPU ranks cannot serve."""

import pytest

from ampcheck.cli import main
from ampcheck.cpu_half import gaps
from ampcheck.errors import UsageError
from ampcheck.launch.script import _spawn

SPAWNING = """
import ctypes, os, sys, time
import paddle
from . import NAME

def worker(word):
    paddle.distributed.init_parallel_env()
    print(word, NAME, paddle.distributed.get_rank(), sys.argv[1:])
    time.sleep(0.3 * paddle.distributed.get_rank())
    os.mkdir(f"done{paddle.distributed.get_rank()}")
paddle.distributed.spawn(worker, ("hello",), nprocs=2).join()
os.rename("done1", f"moved by {paddle.distributed.get_rank()}")
ctypes.CDLL("libcudart.so.0")
"""


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(["launch", "--device=cpu", *words]), *capsys.readouterr())


def test_a_module_spawns_its_workers_and_a_missing_feature_is_not_its_crash(launch, tmp_path):
    (package := tmp_path / "project").mkdir()
    (package / "__init__.py").write_text("NAME = 'project'")
    (package / "train.py").write_text(SPAWNING)
    status, output, notices = launch("-m", "project.train", "-n", "5")
    for rank in range(2):
        assert output.count(f"hello project {rank} ['-n', '5']") == 1
    assert [path.name for path in tmp_path.glob("moved*")] == ["moved by 0"]
    assert status == 2
    assert "The emulation is the cause" in notices
    assert "train.py:13" in notices


@pytest.mark.parametrize(
    ("module", "words"),
    [("nowhere.train", "cannot run -m nowhere.train"), ("paddle.distributed.launch", "-n N")],
)
def test_a_wrong_module_is_a_usage_error(launch, module, words):
    status, output, notices = launch("-n", "1", "-m", module)
    assert (status, words in notices, "Traceback" in output) == (2, True, False)


def test_spawning_another_number_of_ranks_names_the_option():
    with pytest.raises(UsageError, match="Give -n 4"):
        _spawn(print, nprocs=4)


def test_a_second_spawn_is_refused_since_the_other_ranks_have_ended(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    monkeypatch.setattr("ampcheck.launch.script._spawns", iter([1]))
    with pytest.raises(UsageError, match="calls spawn twice"):
        _spawn(print)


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
