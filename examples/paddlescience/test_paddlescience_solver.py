"""PaddleScience's Solver, unchanged, under `ampcheck check`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_a_loss_made_of_second_derivatives_passes(ranks):
    command = [sys.executable, "-m", "ampcheck", "check", "-n", ranks, "--steps", "30", "--json"]
    script = Path(__file__).with_name("solve_laplace.py")
    (verdict,) = json.loads(subprocess.run([*command, script], stdout=subprocess.PIPE).stdout)
    assert (verdict["verdict"], verdict["findings"]) == ("pass", [])
    assert {"gradients", "updates", "scaling"} <= set(verdict["checks_run"])
