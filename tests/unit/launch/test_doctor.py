import contextlib
import sys

import pytest

from ampcheck.cli import doctor, main
from ampcheck.launch import paddle_build, trial


@pytest.fixture
def examine(capsys):
    def run(*options):
        return main(["doctor", *options]), capsys.readouterr().out

    return run


@pytest.fixture
def shared_trial(launcher, monkeypatch):
    monkeypatch.setattr(doctor, "open_launcher", lambda _: contextlib.nullcontext(launcher))


@pytest.fixture
def no_trial(monkeypatch):
    monkeypatch.setattr(doctor, "_trial", lambda _: "not run")


def test_a_healthy_machine(examine, shared_trial):
    status, report = examine("--device=cpu")
    assert status == 0, report
    assert f"Paddle    {paddle_build().version}," in report
    assert "are right on 2 CPU ranks" in report
    assert report.endswith("No problems found.\n")


def test_wrong_arithmetic_is_a_problem(examine, shared_trial, monkeypatch):
    monkeypatch.setattr(trial, "TARGET", "builtins:str")
    status, report = examine("--device=cpu")
    assert status == 2
    assert "Trial     PROBLEM: an fp16 matmul and all-reduce gave ['None', 'None']" in report


def test_every_problem_is_listed_with_its_fix(examine, paddle_version, monkeypatch, tmp_path):
    paddle_version("2.6.2")
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "file").touch()
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(tmp_path / "file"))
    status, report = examine()
    assert status == 2
    assert "Paddle 2.6.2 is too old" in report
    assert "pip install --upgrade paddlepaddle" in report
    assert "no-such-compiler" in report
    assert "Set AMPCHECK_CACHE_DIR" in report
    assert report.endswith("3 problems found.\n")


def test_gpus_are_listed_and_need_no_compiler(examine, cuda_paddle, cards, no_trial):
    cards("A100", "V100")
    status, report = examine()
    assert status == 0
    assert "CUDA 12.6 build" in report
    assert [
        line.endswith("those cases skip") for line in report.splitlines() if "NVIDIA" in line
    ] == [False, True]
    assert "Compiler" not in report


def test_gpus_that_a_cpu_build_cannot_use_are_pointed_out(examine, paddle_version, cards, no_trial):
    paddle_version("3.3.1")
    cards("H100")
    assert "install paddlepaddle-gpu to use the NVIDIA H100" in examine()[1]
    assert examine("--device=gpu")[0] == 2


def test_a_broken_driver_is_no_problem_for_a_cpu_build(examine, paddle_version, driver, no_trial):
    paddle_version("3.3.1")
    driver("Driver Not Loaded")
    assert examine()[0] == 0


@pytest.mark.parametrize(("paddle", "status"), [("3.3.1", 2), ("0.0.0", 0)])
def test_a_numpy_that_breaks_the_scaler(
    examine, paddle_version, no_trial, monkeypatch, paddle, status
):
    paddle_version(paddle)
    monkeypatch.setattr(doctor.np, "__version__", "2.4.0")
    got, report = examine("--device=cpu")
    assert (got, "pip install 'numpy<2.4'" in report) == (status, bool(status))


def test_other_systems_are_told_to_use_linux(examine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        status, report = examine()
    assert status == 2
    assert "only on Linux" in report


@pytest.mark.parametrize(("found", "said"), [("lib.so", "tcmalloc\n"), (None, "the system's. CPU")])
def test_a_missing_tcmalloc_is_advice_and_no_problem(
    examine, paddle_version, no_trial, monkeypatch, found, said
):
    paddle_version("3.3.1")
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    monkeypatch.setattr(doctor, "find_tcmalloc", lambda: found)
    status, report = examine("--device=cpu")
    assert status == 0
    assert f"Allocator {said}" in report
