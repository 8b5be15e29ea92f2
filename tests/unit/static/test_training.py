"""Static graphs on real ranks: what is recorded of them, and that the checks can fail on it."""

from pathlib import Path

import numpy as np
import pytest

from ampcheck.cases.case import Case, parse_case
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.cases.recipe import OVERFLOW_STEPS, Recipe, RunSpec
from ampcheck.running.runner import Runner
from ampcheck.running.runs import Runs
from ampcheck.settings import Settings

STEPS = 10
SKIPPED = [step for step in OVERFLOW_STEPS if step < STEPS]
REGRESSION = ModelRef(
    "regression", f"{Path(__file__).with_name('regression.py')}:model", frozenset({"static"})
)
BROKEN = """
version = 1
[broken]
title = "Nothing is cast, the sums outlive their step, and they are not averaged"
[[broken.edits]]
module = "paddle.distributed.auto_parallel.static.engine"
function = "Engine._prepare_program"
old = "enable=self._strategy.amp.enable"
new = "enable=False"
[[broken.edits]]
module = "paddle.distributed.passes.auto_parallel_gradient_merge"
function = "_pir_append_gradient_merge_backward_op"
old = "fill_value=float(0)"
new = "fill_value=0.001"
[[broken.edits]]
module = "paddle.distributed.passes.auto_parallel_gradient_merge"
function = "_append_scale_op_after_comm"
old = "1.0 / k_steps"
new = "1.0"
"""


@pytest.fixture(scope="module")
def runner(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("static")
    return Runner(Runs(launcher, folder / "scratch"), Settings(), folder / "logs", diagnose=False)


@pytest.fixture(scope="module")
def trace(runner):
    case = parse_case("mlp-tp2-fp16-O2-static-accum-overflow")
    spec = RunSpec(case, Recipe.of(case, steps=STEPS), MODELS["mlp"].source)
    return runner.runs.fresh(spec, runner.log_root)


def test_every_parameter_is_recorded_in_every_role(trace):
    applied = [step for step in range(STEPS) if step not in SKIPPED]
    expected = {
        "weight": ("fp16", list(range(STEPS + 1))),
        **dict.fromkeys(["master", "moment1", "moment2"], ("fp32", list(range(STEPS + 1)))),
        **dict.fromkeys(["raw", "micro0", "micro3"], ("fp16", list(range(STEPS)))),
        "gradient": ("fp16", applied),
    }
    for role, wanted in expected.items():
        recorded = {name: (s.layouts[0].dtype, s.steps) for name, s in trace.role(role).items()}
        assert recorded == dict.fromkeys(trace.setup.parameters, wanted), role


def test_shards_are_joined_by_their_placements(trace):
    up, down = (trace.role("moment1")[f"block0.{name}.weight"] for name in ("up", "down"))
    assert (up.layouts[0].over("mp"), up.values.shape[1:]) == ("S1", (16, 32))
    assert (down.layouts[0].over("mp"), down.values.shape[1:]) == ("S0", (32, 16))


def test_gradients_are_copied_before_paddle_changes_them_in_place(trace):
    def at_step_1(role):
        return trace.role(role)["head.weight"].at([1]).values[0]

    parts = [at_step_1(f"micro{index}") for index in range(4)]
    assert len({part.tobytes() for part in parts}) == 4
    rounding = 2**-9 * np.abs(parts).sum(0).max()
    np.testing.assert_allclose(at_step_1("raw"), sum(parts), atol=rounding)
    np.testing.assert_allclose(at_step_1("raw"), 512 * at_step_1("gradient"), atol=rounding)


def test_planted_overflows_are_skipped_and_lower_the_scale(trace):
    assert trace.overflow_steps == SKIPPED
    for rank in trace.ranks:
        assert [step for step in range(STEPS) if not rank.stepped[step]] == SKIPPED
        assert rank.scales == [512] * 9 + [128]


def test_each_layer_reports_the_dtype_of_its_op(trace):
    linear = ["embed", "head", *(f"block{i}.{name}" for i in (0, 1) for name in ("up", "down"))]
    expected = {("matmul", name, "fp16") for name in linear}
    expected |= {("activation", f"block{i}.activation", "fp16") for i in (0, 1)}
    assert {tuple(entry[1:]) for entry in trace.ranks[0].computed} == expected


def test_an_unlisted_convolution_is_not_expected_in_half(runner):
    case = Case("depthwise", dp=2, dtype="bf16", level="O1", features=frozenset({"static"}))
    source = f"{Path(__file__).with_name('depthwise.py')}:model"
    trace = runner.runs.fresh(RunSpec(case, Recipe.of(case, steps=2), source), runner.log_root)
    computed = {tuple(entry[1:]) for entry in trace.ranks[0].computed}
    assert computed == {("product", "0", "fp32"), ("matmul", "2", "bf16")}


def test_a_partial_loss_is_reduced_and_a_frozen_layer_is_recorded(runner):
    verdict = runner.judge(Case("regression", dp=2, features=frozenset({"static"})), REGRESSION)

    assert (verdict.verdict, verdict.findings) == ("pass", [])
    assert {"twin_loss", "twin_gradient", "gradient", "update", "reduction"} <= set(verdict.errors)


def test_faults_in_the_static_passes_are_found(runner, tmp_path, monkeypatch):
    (tmp_path / "faults.toml").write_text(BROKEN)
    monkeypatch.setattr(runner, "patches", (f"{tmp_path / 'faults.toml'}:broken",))
    features = frozenset({"static", "accum"})
    case = Case("regression", dp=2, dtype="bf16", level="O1", features=features)

    codes = {finding.code for finding in runner.judge(case, REGRESSION).findings}

    assert codes >= {
        *("dtypes/matmul", "accumulation/uncleared", "reduction/mismatch"),
        *("static/gradient", "gradients/mismatch"),
    }
