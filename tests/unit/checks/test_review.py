"""What holds for the checks as a whole."""

import math
import re
from pathlib import Path

import pytest

from ampcheck import checks
from ampcheck.checks.outcome import conclude
from ampcheck.checks.review import CHECKS

UP = "block0.up.weight"
ROOT = Path(__file__).parents[3]


def test_healthy_training_passes_with_measured_errors(each):
    verdict = each.verdict()
    assert [str(finding) for finding in verdict.findings] == []
    assert {"loss", "gradient", "reduction", "update"} <= set(verdict.usage)
    assert 0 < verdict.worst_usage <= 1
    assert not any("proves little" in note for note in verdict.notes)
    assert set(verdict.layer_errors) == set(each.trace.setup.parameters)
    assert len(verdict.losses) == len(verdict.baseline_losses) == len(verdict.loss_band) == 20
    assert bool(verdict.loss_scales) == (each.evidence.case.dtype == "fp16")


@pytest.mark.parametrize("number", [math.nan, math.inf])
@pytest.mark.parametrize("role", ["raw", "gradient", "weight", "master", "moment1", "moment2"])
def test_one_number_that_is_not_finite_never_passes(split, role, number):
    split.values(role, UP, 11).flat[5] = number
    split.swap(twins={"repeat": split.trace})
    assert UP in {finding.parameter for finding in split.verdict().findings}


def test_a_nan_fails_even_if_the_baseline_has_it_too(split):
    split.values("gradient", UP, 11)[:] = math.nan
    split.values("raw", UP, 11, split.evidence.replay)[:] = math.nan
    verdict = split.verdict()
    assert "gradients/mismatch" in {finding.code for finding in verdict.findings}
    assert verdict.usage["gradient"] == math.inf


def test_mixed_precision_that_is_silently_off_fails_though_its_numbers_are_perfect(loaded):
    loaded.claim(dtype="bf16", level="O2")
    codes = loaded.codes()
    assert {"dtypes/matmul", "dtypes/weight", "dtypes/master"} <= set(codes)
    assert not [code for code in codes if code.startswith(("loss/", "gradients/"))]


def test_a_cause_is_reported_before_its_effects(split):
    split.values("gradient", UP, 3)[:] *= 2
    split.ranks[0].losses[4] = split.ranks[1].losses[4] = 99.0
    codes = split.codes()
    order = ["reduction/mismatch", "gradients/mismatch", "loss/mismatch"]
    assert [code for code in codes if code in order] == order


def test_a_misshapen_gradient_is_a_finding_and_the_other_checks_still_run(split):
    series = split.trace.role("gradient")[UP]
    series.values = series.values[:, :, ::2]
    assert {"run/malformed", "gradients/mismatch"} <= set(split.codes())


@pytest.mark.parametrize(
    ("key", "lose", "named"),
    [
        ("split", lambda changed: changed.trace.tensors.pop("drawn"), "drawn tensors"),
        ("split", lambda changed: changed.trace.tensors.pop("raw"), "raw tensors"),
        ("sharded", lambda changed: changed.trace.tensors.pop("micro3"), "micro-batch tensors"),
        (
            "loaded",
            lambda changed: setattr(changed.ranks[0].probes, "loader", None),
            "loader probe",
        ),
        (
            "recomputed",
            lambda changed: setattr(changed.ranks[0], "validation_loss", None),
            "validation",
        ),
        ("split", lambda changed: changed.swap(twins={}), "repeat twin"),
        (
            "split",
            lambda changed: changed.evidence.twins["repeat"].tensors.clear(),
            "lacks the gradient",
        ),
        (
            "split",
            lambda changed: changed.evidence.twins["repeat"].tensors.pop("master"),
            "the master",
        ),
        ("split", lambda changed: changed.trace.tensors.pop("gradient"), "gradient tensors"),
        ("split", lambda changed: changed.drop("raw", UP), f"raw gradient of {UP}"),
        ("split", lambda changed: changed.swap(replay=None), "replay"),
        ("split", lambda changed: changed.swap(baseline=None), "baseline"),
        ("loaded", lambda changed: changed.swap(twins={}), "fp32 replay twin"),
    ],
)
def test_missing_evidence_is_inconclusive(exhibit, key, lose, named):
    lose(changed := exhibit(key))
    finding = changed.finding("run/no-evidence")
    assert (named in finding.message, finding.inconclusive) == (True, True)


def test_every_check_either_ran_or_says_why_not(split):
    split.swap(twins={})
    verdict = split.verdict()
    assert sorted([*verdict.checks_run, *verdict.not_checked]) == sorted(c.name for c in CHECKS)
    assert verdict.not_checked["repeat twin"] == "no repeat twin"
    assert verdict.not_checked["loader"] == "only for cases with loader"
    assert "initialisation" in verdict.checks_run


@pytest.mark.parametrize(("role", "first"), [("gradient", "7 gradients"), ("master", "6 weights")])
def test_digests_differ_from_the_step_where_the_numbers_do(split, role, first):
    before = split.verdict().digests
    split.values(role, UP, 7).flat[0] *= 1 + 2.0**-23
    after = split.verdict().digests
    assert list(before)[:4] == [
        "initial weights",
        "step 0 loss",
        "step 0 gradients",
        "step 0 weights",
    ]
    assert [key for key in before if before[key] != after[key]] == [f"step {first}"]


def test_a_bound_of_zero_fails_any_error(split):
    split.swap(bounds=dict.fromkeys(split.evidence.bounds, 0.0))
    verdict = split.verdict()
    assert verdict.usage["gradient"] == verdict.usage["loss"] == math.inf


def test_float64_shows_the_error_of_fp32_itself(loaded):
    verdict = loaded.verdict()
    assert 0 < verdict.errors["fp32_gradient"] < 1e-4
    assert 0 < verdict.errors["fp32_loss"] < 1e-4
    assert "fp32_loss" not in verdict.usage
    assert any("float64" in note for note in verdict.notes)


def test_every_finding_that_the_checks_spell_out_is_documented():
    source = "".join(file.read_text() for file in Path(checks.__file__).parent.glob("*.py"))
    codes = set(re.findall(r'"([a-z]+/[a-z0-9-]+)"', source))
    page = (ROOT / "docs/checks.md").read_text()
    assert len(codes) > 20
    assert sorted(code for code in codes if f"`{code}`" not in page) == []


def test_a_script_without_references_is_inconclusive_and_gets_the_other_checks(scaled):
    why = {"baseline": "a script has none", "replay": "its batches are not seeded"}
    scaled.make_script()
    scaled.swap(baseline=None, replay=None, unavailable=why)
    verdict = scaled.verdict()
    assert conclude(verdict).verdict == "inconclusive"
    assert {"scaling", "reduction", "updates", "dtypes", "replicas"} <= set(verdict.checks_run)
    assert verdict.not_checked["gradients"] == why["replay"]
    scaled.values("gradient", UP, 3)[:] *= 1024
    assert "clipping/mismatch" in scaled.codes()


def test_a_missing_private_name_stops_only_the_checks_that_need_it(split):
    split.ranks[0].missing["state"] = "ampcheck needs updating: no _master_weights"
    verdict = split.verdict()
    assert {finding.code for finding in verdict.findings} == {"run/no-evidence"}
    assert "_master_weights" in verdict.findings[0].message
    assert "updates" in verdict.not_checked
    assert {"gradients", "loss", "reduction"} <= set(verdict.checks_run)
