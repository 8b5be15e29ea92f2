"""`ampcheck list` and `ampcheck run`, on real ranks."""

import json
import shlex
from pathlib import Path

import pytest

from ampcheck.cases import matrix
from ampcheck.cases.case import parse_case
from ampcheck.cases.features import FEATURES
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import Unavailable, open_launcher
from ampcheck.report.results import read_results
from ampcheck.running.runs import Runs


def baselines(jobs):
    return [job for job in jobs if job.payload.spec.is_baseline and not job.payload.spec.replay]


def test_list_prints_the_tier_of_the_option_or_of_the_project(command):
    names = {name: [case.name for case in matrix.tier(name)] for name in ("pr", "full")}
    assert command("list").stdout.splitlines() == names["pr"]
    Path("pyproject.toml").write_text('[tool.ampcheck]\ntier = "full"')
    assert command("list").stdout.splitlines() == names["full"]
    assert command("list", "--tier", "pr").stdout.splitlines() == names["pr"]


def test_list_explains_every_word(command):
    assert {*MODELS, *FEATURES, "mastergrad"} <= set(command("list", "--words").stdout.split())


def test_a_healthy_run_exits_0_and_shares_its_baseline_but_not_with_the_next_run(command, jobs):
    done = command("run", "MLP_dp2_float16", "mlp-bf16-O2", "mlp-dp2-fp16-O1", "--json")
    assert done.returncode == 0, done.stdout
    first, second = json.loads(done.stdout)
    assert [first["case"], second["case"]] == ["mlp-dp2-fp16-O1", "mlp-bf16-O2"]
    assert (first["verdict"], first["findings"], len(first["losses"])) == ("pass", [], 20)
    assert first["losses"] != first["baseline_losses"] == second["baseline_losses"]
    assert len(baselines(jobs)) == 1
    assert [case.verdict for case in read_results(Path("amp-results")).cases] == ["pass"] * 2
    assert not list(Path("amp-results").rglob("scratch"))

    Path("pyproject.toml").write_text("[tool.ampcheck]\nseed = 1\nsteps = 22")
    assert "1 passed" in command("run", "mlp-bf16-O2").stdout
    (later,) = read_results(Path("amp-results")).cases
    assert len(baselines(jobs)) == 2
    assert len(later.baseline_losses) == 22
    assert later.baseline_losses[0] != second["baseline_losses"][0]


def test_within_a_run_a_baseline_serves_only_the_same_recipe_and_patches(tmp_path, monkeypatch):
    runs, trained = Runs(None, tmp_path), []
    record = {"setup": {"parameters": {}, "learning_rate": 1}, "rank": {}, "tensors": {}}
    monkeypatch.setattr(runs, "records", lambda spec, _: trained.append(spec) or [record])
    case = parse_case("mlp")
    specs = [RunSpec(case, recipe, "a:b") for recipe in (Recipe(), Recipe(1), Recipe(clip=True))]
    specs += [RunSpec(case, Recipe(), "a:c"), RunSpec(case, Recipe(), "a:b", patches=("p",))]
    for spec in specs * 2:
        runs.shared(spec, tmp_path)
    assert trained == specs


def test_a_failure_exits_1_and_says_what_where_and_how_to_repeat_it(command, jobs):
    bounds = "loss_rtol = 0\nloss_atol = 1e-9\ngradient = 1e-9"
    Path("tight.toml").write_text(f"[model.mlp.bf16.O1]\n{bounds}")
    done = command("run", "mlp-dp2-bf16", "--seed", "2", "--tolerances", "tight.toml")
    (verdict,) = read_results(Path("amp-results")).cases
    assert (done.returncode, verdict.verdict) == (1, "fail")
    for said in (
        f"[loss/mismatch] step 0, ranks 0,1: the loss is {verdict.losses[0]:.7g}",
        f"the baseline's {verdict.baseline_losses[0]:.7g}",
        "the limit is 1e-09",
        "The precision is at fault",
        "the forward pass first diverges at embed",
        "x this case   . fp32 baseline",
        verdict.log_dir,
        verdict.command,
    ):
        assert said in done.stdout
    assert list(Path(verdict.log_dir).iterdir())
    assert shlex.split(verdict.command)[1:] == [
        *("run", "mlp-dp2-bf16-O1", "--seed", "2", "--tolerances", "tight.toml")
    ]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("mlp-dp2 lama-dp2", "Did you mean llama-dp2-fp32?"),
        ("mlp-sp", "cannot run"),
        ("mlp --seed -1", "seed=-1"),
        ("mlp --steps 5", "steps=5"),
        ("mlp --patch nothing-like-it", "no patch"),
        ("mlp --tolerances absent.toml", "absent.toml"),
        ("mlp --data text.txt", "language models"),
        ("llama --data absent.txt", "absent.txt"),
        ("mlp --nnodes 2", "go together"),
        ("mlp --checkpoint-every 5", "--checkpoint-dir"),
        ("mlp-resume --checkpoint-dir d", "does not support"),
        ("llama-dp2-zero1-bf16-O2-mastergrad-tensorfusion --checkpoint-dir d", "does not support"),
        ("mlp --results /dev/null/results", "cannot write"),
    ],
)
def test_bad_usage_exits_2_before_any_training(command, jobs, words, said):
    done = command("run", "--json", *words.split())
    assert (done.returncode, done.stdout, jobs) == (2, "", [])
    assert said in done.stderr


def test_a_case_that_this_machine_cannot_run_exits_2(command, jobs, launcher, monkeypatch):
    def refuse(_):
        raise Unavailable("it needs 2 GPUs")

    monkeypatch.setattr(launcher, "run", refuse)
    done = command("run", "mlp-dp2", "--json")
    assert (done.returncode, json.loads(done.stdout)[0]["verdict"]) == (2, "error")
    assert "it needs 2 GPUs" in done.stderr
    Path("pyproject.toml").write_text("[tool.ampcheck]\nstrict = true")
    done = command("run", "mlp-dp2")
    assert (done.returncode, "[run/unavailable]" in done.stdout) == (1, True)


def test_ctrl_c_during_a_diagnosis_keeps_the_verdict(command, jobs, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    wrong = Verdict("mlp-fp32", "fail", findings=[Finding("gradients", "mismatch", "it is off")])
    monkeypatch.setattr("ampcheck.running.runner.judge", lambda *_: wrong)
    monkeypatch.setattr("ampcheck.running.diagnosis.diagnose", interrupt)
    done = command("run", "mlp-fp32")
    assert (done.returncode, "it is off" in done.stdout) == (130, True)
    (stored,) = json.loads(Path("amp-results/latest/results.json").read_text())["cases"]
    assert (stored["verdict"], stored["notes"]) == ("fail", ["The diagnosis was interrupted."])


def test_text_is_learned_and_its_held_out_end_is_judged(command, jobs, monkeypatch):
    from ampcheck.running import runner

    seen, review = [], runner.review
    monkeypatch.setattr(runner, "review", lambda *a: seen.append(a[0]) or review(*a))
    Path("text.txt").write_text("abcdefg " * 450 + "0123456789" * 40)
    Path("pyproject.toml").write_text("[tool.ampcheck]\ndata_cache = false")
    done = command("run", "llama-bf16-O2", "--data", "text.txt", "--json")
    assert done.returncode == 0, done.stdout
    losses = json.loads(done.stdout)[0]["losses"]
    assert losses[-1] < losses[0] / 2
    evidence = seen[-1]
    # The digits lie wholly in the validation split, so the model has never seen them.
    assert evidence.trace.validation_loss > 0.8 * losses[0]
    assert evidence.trace.validation_loss == pytest.approx(evidence.baseline.validation_loss, 0.05)


def test_both_launchers_give_the_same_bits(launcher, tmp_path):
    case = parse_case("mlp-dp2-fp16-O2")
    spec = RunSpec(case, Recipe.of(case), MODELS["mlp"].source)
    with open_launcher("cpu", "paddle") as other:
        forked, launched = (
            Runs(one, tmp_path).fresh(spec, tmp_path / one.kind) for one in (launcher, other)
        )
    assert forked.losses[-1] < forked.losses[0]
    assert forked.losses == launched.losses
    assert forked.validation_loss == launched.validation_loss


def test_a_built_in_models_headroom_is_measured_only_on_request(command):
    (plain,) = json.loads(command("run", "mlp-fp16-O1", "--json").stdout)
    (asked,) = json.loads(command("run", "mlp-fp16-O1", "--json", "--headroom").stdout)
    assert (plain["peaks"], asked["losses"]) == ([], plain["losses"])
    assert 1 < asked["peaks"][0]["value"] < 100
