"""The GPU path's decisions, with stand-ins for NVIDIA's library and for a CUDA build of Paddle."""

import os
import re
import threading
from types import SimpleNamespace

import pytest

from ampcheck.batch_runner.runner import BatchResults, BatchRunner
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.cases.support import checked_case
from ampcheck.errors import SetupError, UsageError
from ampcheck.known_bugs import op_signs
from ampcheck.launch import Nodes, Unavailable, locks, open_launcher
from ampcheck.launch.gpus import visible_gpus
from ampcheck.ops import table
from ampcheck.ops.excuses import Excuses
from ampcheck.ops.property import TrialFailure
from ampcheck.ops.sweep import Sweep
from ampcheck.ops.trials import OpTrial
from ampcheck.running.runs import Runs
from ampcheck.scripts import determinism
from ampcheck.settings import Settings


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ("2,0", [2, 0]),
        (" 1, 2 ", [1, 2]),
        ("", []),
        ("-1", []),
        ("0,7,1", [0]),
        ("1,1,2", [1]),
        ("{2},{0}", [2, 0]),
        ("{1:.13},0", [1, 0]),
        ("GPU-", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(cards, monkeypatch, chosen, expected):
    uuids = cards("A100", "A100", "A100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen.format(*uuids))
    assert [gpu.uuid for gpu in visible_gpus()] == [uuids[index] for index in expected]


def test_only_one_mig_instance_is_usable(cards, monkeypatch):
    cards("A100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    assert [(gpu.label, gpu.has("bf16")) for gpu in visible_gpus()] == [("MIG-a", True)]


@pytest.mark.parametrize("answer", [[], "LibraryNotFound"])
def test_no_driver_or_no_card_is_no_gpu(driver, answer):
    driver(answer)
    assert visible_gpus() == []


def test_a_broken_driver_does_not_quietly_become_a_cpu_run(cuda_paddle, driver):
    driver("Driver/library version mismatch")
    with pytest.raises(SetupError, match="version mismatch\nRepair the NVIDIA driver"):
        open_launcher("auto")
    assert open_launcher("cpu").device == "cpu"


def test_auto_takes_gpus_and_paddles_launcher_with_a_cuda_build(gpu_machine):
    launcher = open_launcher()
    assert (launcher.device, launcher.kind) == ("gpu", "paddle")


def test_auto_takes_cpus_when_no_gpu_is_visible(gpu_machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launcher = open_launcher()
    assert (launcher.device, launcher.kind) == ("cpu", "fork")
    with pytest.raises(SetupError, match="no GPU is visible"):
        open_launcher("gpu")


def test_auto_takes_cpus_with_a_cpu_build(cards, paddle_version):
    cards("A100")
    paddle_version("3.3.1")
    assert open_launcher().device == "cpu"
    with pytest.raises(SetupError, match=r"is a CPU build\. Install paddlepaddle-gpu"):
        open_launcher("gpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "device='tpu' must be one of auto, gpu, cpu"),
        ({"launcher": "mpi"}, "launcher='mpi' must be one of fork, paddle"),
        ({"launcher": "fork", "nodes": Nodes(2, "127.0.0.1:1", 0)}, "cannot span machines"),
    ],
)
def test_a_wrong_choice_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        open_launcher(**options)


@pytest.mark.parametrize("kind", ["fork", "paddle"])
def test_each_rank_gets_one_gpu_nccl_and_repeatable_kernels(gpu_machine, job, monkeypatch, kind):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"3,{gpu_machine[1]},0")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    with open_launcher("gpu", kind) as launcher:
        seen = launcher.run(job("surroundings"))
    assert [(rank["device"], rank["world"]) for rank in seen] == [("gpu:0", 2), ("gpu:1", 2)]
    expected = {
        "CUDA_VISIBLE_DEVICES": f"3,{gpu_machine[1]}",
        "PADDLE_DISTRI_BACKEND": "nccl",
        "FLAGS_cudnn_deterministic": "1",
        "FLAGS_embedding_deterministic": "1",
        "NVIDIA_TF32_OVERRIDE": "0",
    }
    for rank in seen:
        assert rank["environment"].items() >= expected.items()


def test_too_few_gpus_is_a_reason_to_skip(gpu_machine, job):
    with pytest.raises(Unavailable, match="needs 8 GPUs, and this machine shows 4"):
        open_launcher().run(job("echo", ranks=8))


def test_bf16_goes_only_to_cards_that_have_it(cuda_paddle, cards, job):
    uuids = cards("V100", "H100")
    with open_launcher("gpu", "fork") as launcher:
        (seen,) = launcher.run(job("surroundings", ranks=1, needs=["bf16"]))
        assert seen["environment"]["CUDA_VISIBLE_DEVICES"] == uuids[1]
        assert len(launcher.run(job("echo"))) == 2
        with pytest.raises(Unavailable, match=r"needs 2 GPUs with bf16 .* NVIDIA V100 lacks"):
            launcher.run(job("echo", needs=["bf16"]))


def test_fp16_is_skipped_on_cards_that_would_quietly_run_it_in_fp32(cuda_paddle, cards, job):
    cards("P100", "V100")
    with open_launcher("gpu", "fork") as launcher:
        assert len(launcher.run(job("echo", ranks=1, needs=["fp16"]))) == 1
        with pytest.raises(Unavailable, match=r"fp16 \(compute capability 7.0\).* P100 lacks"):
            launcher.run(job("echo", needs=["fp16"]))


def test_flash_attention_is_skipped_on_cards_that_have_only_fp16(cuda_paddle, cards, tmp_path):
    cards("V100", "V100", "V100", "V100")
    reason = "with flash attention (compute capability 8.0), which NVIDIA V100 lacks"
    case, launcher = checked_case("llama-tp2-fp16-O2-flashattn"), open_launcher()
    with pytest.raises(Unavailable, match=re.escape(reason)):
        Runs(launcher, tmp_path).fresh(RunSpec(case, Recipe(), ""), tmp_path)
    ops = ["F.flash_attention.flash_attention", "_C_ops.flash_attn"]
    sweep = Sweep(BatchRunner(launcher, tmp_path), Settings(), tmp_path, ops)
    assert [sweep.judge(op).verdict for op in ops] == ["skip", "skip"]
    assert reason in sweep.judge(ops[0]).notes[0]


def test_a_trial_that_may_write_out_of_bounds_gets_a_launch_of_its_own(gpu_machine, tmp_path):
    launches = []

    def run(_target, trials, *_):
        launches.append([trial.name for trial in trials])
        return BatchResults()

    runner = SimpleNamespace(launcher=open_launcher(), scratch=tmp_path, patches=(), run=run)
    Sweep(runner, Settings(), tmp_path, ["F.conv2d", "abs"]).judge("F.conv2d")
    overruns, fits = (f"image, depthwise, groups=A|{words}|fp32" for words in ("S0 S0 =", "R R ="))
    assert [names for names in launches if overruns in names] == [[overruns]]
    assert all(len(names) > 20 for names in launches if fits in names)


@pytest.mark.parametrize(
    ("op", "text", "words", "is_uneven", "fault", "on_gpu"),
    [
        # That bug explains any result of a kernel that goes out of bounds.
        ("F.conv2d", "image, depthwise, groups=A", "S0 S0 =", False, "died", True),
        ("F.conv2d", "image, depthwise, groups=A", "S0 S0 =", False, "value", True),
        ("F.conv2d", "image, depthwise, groups=A", "R R =", False, "value", False),
        # This bug is in transpose and softmax, which attention does not call on CUDA.
        ("F.scaled_dot_product_attention", "q, k, v", "S0 S0 S0 =", True, "raised", False),
    ],
)
def test_only_an_ops_known_gpu_faults_are_excused(op, text, words, is_uneven, fault, on_gpu):
    trial = OpTrial(table.sample(op, text, is_uneven), (tuple(words.split()),))
    error = ("raised ValueError: (InvalidArgument)", "ValueError") if fault == "raised" else ("",)
    excuses = Excuses(op_signs("3.3.1"), is_gpu=True)
    assert bool(excuses.bug_behind(trial, TrialFailure(fault, "forward", *error))) == on_gpu


def test_check_keeps_kernels_deterministic_whatever_the_script_sets(monkeypatch):
    flags = {"FLAGS_cudnn_exhaustive_search": 1}
    paddle = SimpleNamespace(get_device=lambda: "gpu:0", set_flags=lambda new: flags.update(new))
    monkeypatch.setattr(os, "environ", {"NVIDIA_TF32_OVERRIDE": "1"})
    determinism.after_import(paddle)
    paddle.set_flags({"FLAGS_cudnn_deterministic": False, "FLAGS_check_nan_inf": True})
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"
    assert [name for name, value in sorted(flags.items()) if value] == [
        "FLAGS_check_nan_inf",
        "FLAGS_cudnn_deterministic",
        "FLAGS_embedding_deterministic",
    ]


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ([], {}, 4),
        (["--amp-device=cpu"], {}, 128),
        ([], {"PYTEST_XDIST_AUTO_NUM_WORKERS": "128"}, 128),
    ],
)
def test_n_auto_starts_one_worker_for_each_gpu(
    gpu_machine, pytester, monkeypatch, options, variables, expected
):
    class ManyCores:
        def pytest_xdist_auto_num_workers(self):
            return 128

    monkeypatch.delenv("PYTEST_XDIST_AUTO_NUM_WORKERS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = pytester.parseconfig(*options)
    config.pluginmanager.register(ManyCores())
    assert config.hook.pytest_xdist_auto_num_workers(config=config) == expected


def test_a_job_avoids_locked_gpus_and_waits_when_too_few_are_free(gpu_machine, job):
    is_waiting, results = threading.Event(), []
    big = job("echo", ranks=3, on_progress=lambda _: is_waiting.set())
    with open_launcher("gpu", "fork") as launcher:
        with locks.borrow(gpu_machine[:2], 2):
            seen = launcher.run(job("surroundings"))
            assert seen[0]["environment"]["CUDA_VISIBLE_DEVICES"] == ",".join(gpu_machine[2:])
            thread = threading.Thread(target=lambda: results.extend(launcher.run(big)))
            thread.start()
            assert is_waiting.wait(60)
            assert results == []
        thread.join()
    assert len(results) == 3
