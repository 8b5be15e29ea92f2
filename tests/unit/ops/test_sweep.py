"""The sweep on real ranks, with faults planted in Paddle."""

import subprocess
from pathlib import Path

import pytest

from ampcheck.batch_runner.runner import BatchRunner
from ampcheck.launch import Job, open_launcher
from ampcheck.ops import table
from ampcheck.ops.property import TrialFailure
from ampcheck.ops.reproducer import reproducer
from ampcheck.ops.sweep import Sweep
from ampcheck.ops.trials import OpTrial
from ampcheck.running.op_warnings import notes_in
from ampcheck.settings import Settings

HERE = Path(__file__).parent
PLANTED = [
    "F.softmax",
    "triu",
    "roll",
    "transpose",
    "F.gelu",
    "F.elu",
    "F.selu",
    "clip",
    "pow",
    "tile",
]

pytestmark = pytest.mark.usefixtures("paddle_of_the_patches")


def sweep(launcher, folder, ops, patches=(), **settings):
    runner = BatchRunner(launcher, folder / "scratch", patches)
    swept = Sweep(runner, Settings(**settings), folder / "logs", ops)
    return {op: swept.judge(op) for op in ops}


def test_a_wrong_rule_in_each_of_ten_ops_is_caught(tmp_path, monkeypatch):
    library = tmp_path / "wrong_rules.so"
    source = HERE / "wrong_rules.cc"
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", source, "-o", library], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    with open_launcher("cpu", "fork", ("ampcheck.ops.rank",)) as launcher:
        verdicts = sweep(launcher, tmp_path, [*PLANTED, "sin"])
    assert verdicts.pop("sin").verdict == "pass"
    for op, verdict in verdicts.items():
        assert (verdict.verdict, verdict.by_precision["fp32"]) == ("fail", "wrong"), op
    (finding,) = verdicts["F.gelu"].findings
    assert finding.facts["call"] == "paddle.nn.functional.gelu([4, 6] as [Partial()])"


def test_a_crash_or_a_hang_fails_only_its_own_op(launcher, tmp_path):
    patches = [f"{HERE / 'endings.toml'}:{name}" for name in ("celu-aborts", "mish-hangs")]
    ops = ["abs", "exp", "sin", "F.celu", "F.mish", "cos"]  # the first two run alone
    verdicts = sweep(launcher, tmp_path, ops, patches, stall_seconds=0.5)
    codes = [[finding.code for finding in verdicts[op].findings] for op in ops]
    assert codes[2:] == [[], ["op/died", "op/not-run"], ["op/hung"], []]
    assert verdicts["F.celu"].findings[0].facts["call"].endswith("[4, 6] as [Shard(1)], 0.5)")
    assert verdicts["F.celu"].by_precision["fp32"] == "crashes"
    assert set(verdicts["cos"].by_precision.values()) == {"right"}


def test_a_typo_behind_a_known_bug_fails_its_op(launcher, tmp_path):
    patches = [f"{HERE / 'endings.toml'}:normalize-has-a-typo"]
    (verdict,) = sweep(launcher, tmp_path, ["F.normalize"], patches).values()
    assert verdict.verdict == "fail"
    assert [found.code for found in verdict.findings if not found.known_bug] == ["op/reference"]


def test_a_bug_that_is_called_fixed_fails_its_op(launcher, tmp_path):
    fixed = ("label-smooth-counts-local-classes",)
    (verdict,) = sweep(launcher, tmp_path, ["F.label_smooth"], fixed_bugs=fixed).values()
    assert verdict.verdict == "fail"


def test_a_reproducer_fails_where_its_trial_does(launcher):
    def script(op, text, axis, where, tensor, precision="fp32"):
        trial = OpTrial(table.sample(op, text), (axis,), precision)
        return reproducer(trial, TrialFailure("value", where, "", tensor=tensor))

    norm, layer_norm = ("linalg.norm", "x, p=2, axis=0"), ("F.layer_norm", "cube, [A, B]")
    scripts = [
        script(*norm, ("S0", "="), "forward", "out"),
        script(*norm, ("S1", "="), "forward", "out", "bf16-O2"),
        script(*layer_norm, ("Psum", "="), "backward", "cube.grad"),
        script(*layer_norm, ("S0", "Psum"), "backward", "cube.grad"),
    ]
    raised, _ = launcher.run(Job(f"{HERE / 'on_ranks.py'}:run_scripts", scripts, 2, None))
    assert raised == ["AssertionError", None, "AssertionError", None]


def test_only_calls_with_placements_known_to_be_wrong_are_noted(launcher, tmp_path):
    file = tmp_path / "calls"
    assert launcher.run(Job(f"{HERE / 'on_ranks.py'}:use_ops", str(file), 2, None)) == [True] * 2
    depthwise, norm = notes_in(file)
    assert "depthwise-filter-gradient-not-partial" in depthwise
    assert "paddle.linalg.norm([4, 6] as [Shard(0)], axis=0)" in norm
    assert notes_in(file, ("norm-adds-the-shards-norms",)) == [depthwise]
    of_var = " ".join(notes_in(tmp_path / "calls-of-var"))
    assert "It runs paddle.mean(" in of_var
    assert "It runs paddle.var(" not in of_var  # on CUDA it is not computed from a mean
