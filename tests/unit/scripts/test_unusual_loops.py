"""What the ranks record of unseeded scripts, frozen parameters and unusual gradients."""

import contextlib
import io
import json
from pathlib import Path

import pytest

from ampcheck.cli import main

LOOPS = Path(__file__).with_name("unusual_loops.py")
UNSEEDED = ("unseeded", "loader", "loader_with_workers", "seeded_by_the_clock")
HEALTHY = (
    *("unfrozen_later", "sparse", "sparse_with_sgd", "sparse_and_lazy"),
    *("given_gradient", "backward_in_two_stages", "guarded_and_finite", "long_run"),
)
WRONG = {"unseeded_and_wrong": 0, "seeded_by_the_clock_and_wrong": 0, "unfrozen_later_and_wrong": 2}
NOT_FINITE = {"late_nan": 55, "nan_that_the_loop_skips": 3}
NOT_FINITE |= {"guarded": 3, "guarded_by_its_value": 3}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    names = [*UNSEEDED, *WRONG, *NOT_FINITE, *HEALTHY, "long_run_wrong_at_the_end"]
    names.append("beside_a_discarded_optimizer")
    pairs = {"frozen_critic": "the critic", "beside_an_fp32_network": "the fp32 network"}
    pairs["both_scaled_first"] = "the second scaled loss"
    options = ["--json", "--device", "cpu", "-n", "1", "--steps", "1000"]
    options += ["--results", str(tmp_path_factory.mktemp("results"))]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        # Each further reference would run all the loops again.
        patch.setattr(
            "ampcheck.running.judging.add_requested_samples", lambda evidence, _: evidence
        )
        main(["check", *options, str(LOOPS), *names, *pairs])
    names += [name for pair in pairs.items() for name in pair]
    return dict(zip(names, json.loads(output.getvalue()), strict=True))


def steps_by_code(verdict):
    return {f"{found['check']}/{found['kind']}": found["step"] for found in verdict["findings"]}


@pytest.mark.parametrize("name", UNSEEDED)
def test_the_references_get_the_first_runs_batches_and_masks(verdicts, name):
    assert 0 < verdicts[name]["errors"]["gradient"] < 0.05


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_gradient_is_found_at_its_first_step(verdicts, name):
    assert steps_by_code(verdicts[name])["gradients/mismatch"] == WRONG[name]
    assert verdicts[name]["errors"]["gradient"] == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize(
    "name",
    [
        *(*HEALTHY, "frozen_critic", "the critic", "beside_an_fp32_network"),
        *("both_scaled_first", "the second scaled loss"),
    ],
)
def test_a_healthy_loop_passes_with_its_gradients_compared(verdicts, name):
    assert (verdicts[name]["verdict"], verdicts[name]["findings"]) == ("pass", [])
    assert {"gradients", "updates"} <= set(verdicts[name]["checks_run"])


def test_an_fp32_network_may_train_beside_a_half_one(verdicts):
    verdict = verdicts["the fp32 network"]
    assert (verdict["verdict"], "updates" in verdict["checks_run"]) == ("pass", True)


def test_a_discarded_optimizer_holds_no_parameter(verdicts):
    assert "loop/not-in-optimizer" in steps_by_code(verdicts["beside_a_discarded_optimizer"])


def test_gradients_are_compared_up_to_the_end_of_a_long_run(verdicts):
    assert steps_by_code(verdicts["long_run_wrong_at_the_end"])["gradients/mismatch"] >= 86


@pytest.mark.parametrize("name", NOT_FINITE)
def test_a_loss_that_is_not_finite_fails_even_if_it_is_late_or_dropped(verdicts, name):
    assert steps_by_code(verdicts[name])["loss/not-finite"] == NOT_FINITE[name]
