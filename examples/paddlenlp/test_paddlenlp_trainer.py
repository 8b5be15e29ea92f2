"""PaddleNLP's AutoTrainer and Trainer, unchanged, under `ampcheck check`."""

import json
import subprocess
import sys
from pathlib import Path

TRAINING = (
    "--output_dir output --per_device_train_batch_size 4 --learning_rate 1e-3 --do_train "
    "--max_steps 100 --save_strategy no --report_to none --fp16_opt_level O2"
)


def checks_passed(own_options, options):
    command = [sys.executable, "-m", "ampcheck", "check", "--json", *own_options.split()]
    script = [Path(__file__).with_name("train_llama.py"), *TRAINING.split(), *options.split()]
    done = subprocess.run([*command, *script], stdout=subprocess.PIPE)
    (verdict,) = json.loads(done.stdout)
    assert (verdict["findings"], done.returncode) == ([], 0)
    return set(verdict["checks_run"])


def test_auto_trainer():
    fp16 = "--fp16 true --scale_loss 1024 --gradient_accumulation_steps 2"
    passed = checks_passed("-n 2 --overflow", f"--enable_auto_parallel true {fp16}")
    assert {"gradients", "updates", "replicas", "planted overflow"} <= passed


def test_trainer():
    assert {"gradients", "updates"} <= checks_passed("-n 1 --steps 7", "--bf16 true")
