"""PaddleNLP's AutoTrainer, unchanged, under `ampcheck check`."""

import json
import subprocess
import sys
from pathlib import Path

TRAINING = (
    "--enable_auto_parallel true --fp16 true --fp16_opt_level O2 --scale_loss 1024 "
    "--gradient_accumulation_steps 2 --per_device_train_batch_size 4 --learning_rate 1e-3 "
    "--do_train --max_steps 100 --save_strategy no --report_to none"
)


def test_auto_trainer(tmp_path):
    check = [sys.executable, "-m", "ampcheck", "check", "-n", "2", "--overflow", "--json"]
    script = [Path(__file__).with_name("train_llama.py"), "--output_dir", tmp_path / "{run}"]
    done = subprocess.run([*check, *script, *TRAINING.split()], stdout=subprocess.PIPE)
    (verdict,) = json.loads(done.stdout)
    assert (verdict["findings"], done.returncode) == ([], 0)
    assert {"gradients", "updates", "replicas", "planted overflow"} <= set(verdict["checks_run"])
