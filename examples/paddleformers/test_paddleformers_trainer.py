"""PaddleFormers' Trainer, unchanged, under `ampcheck check`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TRAINING = (
    "--output_dir output --per_device_train_batch_size 4 --learning_rate 1e-3 --do_train "
    "--max_steps 100 --save_strategy no --report_to none --fp16_opt_level O2"
)
TP2_PP2 = (
    "--tensor_model_parallel_size 2 --pipeline_model_parallel_size 2 "
    "--gradient_accumulation_steps 2"
)


def check(ranks, options):
    command = [
        sys.executable,
        "-m",
        "ampcheck",
        "check",
        "-n",
        str(ranks),
        "--steps",
        "7",
        "--json",
    ]
    script = [Path(__file__).with_name("train_llama.py"), *TRAINING.split(), *options.split()]
    (verdict,) = json.loads(subprocess.run([*command, *script], stdout=subprocess.PIPE).stdout)
    return verdict


@pytest.mark.parametrize(("ranks", "options"), [(1, ""), (2, ""), (4, TP2_PP2)])
def test_bf16_passes(ranks, options):
    verdict = check(ranks, f"--bf16 true {options}")
    assert (verdict["verdict"], verdict["findings"]) == ("pass", [])
    assert {"gradients", "updates"} <= set(verdict["checks_run"])


def test_fp16_on_one_rank_fails_since_its_scaler_does_not_read_main_grad():
    verdict = check(1, "--fp16 true")
    assert (verdict["verdict"], verdict["findings"][0]["kind"]) == (
        "fail",
        "scaler-misses-main-grad",
    )
