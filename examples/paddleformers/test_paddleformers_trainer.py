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


def check(ranks, options, steps=7):
    command = [sys.executable, *f"-m ampcheck check -n {ranks} --steps {steps} --json".split()]
    script = [Path(__file__).with_name("train_llama.py"), *TRAINING.split(), *options.split()]
    (verdict,) = json.loads(subprocess.run([*command, *script], stdout=subprocess.PIPE).stdout)
    return verdict


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(1, ""), (2, ""), (4, f"{TP2_PP2} --max_grad_norm 0")],
    ids=["one-rank", "default-sharding", "tp2-pp2-unclipped"],
)
def test_bf16_passes(ranks, options):
    verdict = check(ranks, f"--bf16 true {options}")
    assert (verdict["verdict"], verdict["findings"]) == ("pass", [])
    assert {"gradients", "updates", "layer dtypes"} <= set(verdict["checks_run"])


def test_a_pipeline_fails_since_paddles_clip_counts_the_tied_embedding_twice():
    verdict = check(4, f"--bf16 true {TP2_PP2}")
    codes = [f"{finding['check']}/{finding['kind']}" for finding in verdict["findings"]]
    assert (verdict["verdict"], codes) == ("fail", ["clipping/mismatch", "gradients/mismatch"])
    assert verdict["findings"][0]["known_bug"] == "fleet-clip-counts-shared-weight-twice"


def test_fp16_on_one_rank_fails_since_its_scaler_does_not_read_main_grad():
    verdict = check(1, "--fp16 true")
    assert verdict["verdict"] == "fail"
    assert verdict["findings"][0]["kind"] == "scaler-misses-main-grad"


def test_fp16_on_one_rank_passes_without_main_grad():
    verdict = check(1, "--fp16 true --amp_master_grad false", steps=20)
    assert (verdict["verdict"], verdict["findings"]) == ("pass", [])


def test_fp16_on_two_ranks_fails_since_paddles_padding_keeps_the_nan_of_an_overflow():
    verdict = check(2, "--fp16 true")
    assert verdict["verdict"] == "fail"
    assert verdict["findings"][0]["known_bug"] == "split-param-padding-keeps-nan"
