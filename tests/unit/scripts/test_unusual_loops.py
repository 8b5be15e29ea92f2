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
    *("given_gradient", "backward_in_two_stages", "frozen_critic"),
)
WRONG = {"unseeded_and_wrong": 0, "seeded_by_the_clock_and_wrong": 0, "unfrozen_later_and_wrong": 2}
NOT_FINITE = {"late_nan": 55, "nan_that_the_loop_skips": 3}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    names = [*UNSEEDED, *WRONG, *NOT_FINITE, *HEALTHY]
    options = ["--json", "--device", "cpu", "-n", "1", "--steps", "1000"]
    options += ["--results", str(tmp_path_factory.mktemp("results"))]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        # Each closer look would run all the loops again.
        patch.setattr("ampcheck.scripts.checking.with_reruns", lambda evidence, _: evidence)
        main(["check", *options, str(LOOPS), *names])
    return dict(zip([*names, "the critic"], json.loads(output.getvalue()), strict=True))


def steps_by_code(verdict):
    return {f"{found['check']}/{found['kind']}": found["step"] for found in verdict["findings"]}


@pytest.mark.parametrize("name", UNSEEDED)
def test_the_references_get_the_first_runs_batches_and_masks(verdicts, name):
    assert 0 < verdicts[name]["errors"]["gradient"] < 0.05


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_gradient_is_found_at_its_first_step(verdicts, name):
    assert steps_by_code(verdicts[name])["gradients/mismatch"] == WRONG[name]
    assert verdicts[name]["errors"]["gradient"] == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize("name", [*HEALTHY, "the critic"])
def test_a_healthy_loop_passes_with_its_gradients_compared(verdicts, name):
    assert (verdicts[name]["verdict"], verdicts[name]["findings"]) == ("pass", [])
    assert {"gradients", "updates"} <= set(verdicts[name]["checks_run"])


@pytest.mark.parametrize("name", NOT_FINITE)
def test_a_loss_is_seen_at_a_step_whose_tensors_are_not_kept(verdicts, name):
    assert steps_by_code(verdicts[name])["loss/not-finite"] == NOT_FINITE[name]
