import pytest

from ampcheck import calibration
from ampcheck.calibration import JudgedTrial
from ampcheck.calibration.proposal import Proposal
from ampcheck.cases.case import parse_case
from ampcheck.checks.verdict import Verdict
from ampcheck.cli import main
from ampcheck.tolerances import DEFAULT_FILE, load_tolerances


def measured(name, losses=(2.0, 1.0, 0.5, 0.5, 0.5), **errors):
    return JudgedTrial(
        parse_case(name), 7, Verdict(name, "pass", errors=errors, baseline_losses=losses)
    )


def loaded(proposal, tmp_path, **options):
    file = tmp_path / "proposed.toml"
    file.write_text(proposal.text("CPU ranks", **options))
    return load_tolerances(file)


def test_a_bound_is_the_margin_times_the_largest_error(tmp_path):
    runs = [
        measured("mlp-bf16-O2", gradient=0.01, loss=0.001, update=0.2, twin_loss=0.0),
        measured("mlp-dp2-bf16-O2-mastergrad", gradient=0.0201, loss=0.002),
        measured("llama-bf16-O2", gradient=0.05),
        measured("mlp-fp32", gradient=0.0),
    ]
    bounds = loaded(Proposal(runs, margin=2), tmp_path).bounds
    assert bounds("bf16", "O2", "mlp")["gradient"] == 0.041
    assert bounds("bf16", "O2", "mlp")["loss_atol"] == 0.004
    assert bounds("bf16", "O2", "other")["gradient"] == 0.1
    assert bounds("bf16", "O2", "mlp")["update"] == 2
    assert bounds("fp32", None, "mlp")["gradient"] == 6.2e-5
    assert bounds("bf16", "O2")["twin_loss"] == 0.004


def test_a_few_cases_propose_nothing_for_other_models(tmp_path):
    proposed = loaded(
        Proposal([measured("mlp-bf16", gradient=0.09)], 3), tmp_path, only_by_model=True
    )
    assert proposed.bounds("bf16", "O1", "mlp")["gradient"] == 0.27
    assert proposed.bounds("bf16", "O1", "mlp")["gradient_floors"] > 0
    assert proposed.bounds("bf16", "O1", "other") == load_tolerances().bounds("bf16", "O1", "other")


def test_no_bound_is_proposed_that_a_zero_gradient_would_pass(tmp_path):
    proposed = loaded(Proposal([measured("mlp-bf16", gradient=0.7)], 4), tmp_path)
    assert proposed.bounds("bf16", "O1", "mlp") == load_tolerances().bounds("bf16", "O1", "mlp")


def test_a_wider_bound_and_a_useless_one_get_warnings(tmp_path):
    proposal = Proposal([measured("mlp-bf16", gradient=0.9, loss=0.1)], 3)
    warnings = " ".join(proposal.warnings(load_tolerances(), loaded(proposal, tmp_path)))
    assert "gradient error of 0.9, above the bound in force" in warnings
    assert "learns too little" in warnings


def test_no_seed_is_used_twice():
    cases = [parse_case(name) for name in ("mlp-fp16", "mlp-dp2-fp16", "mlp-tp2-fp16", "llama")]
    trials = calibration.calibration_trials(cases, seeds=2)
    assert [case for case, _ in trials] == [*cases, cases[-1]]
    seeds = [seed for _, seed in [*trials, *calibration.holdout_trials(cases, 50)]]
    assert len(set(seeds)) == 55


def test_a_case_that_a_known_bug_hits_is_not_healthy():
    cases = [parse_case("mlp-pp2-fp16-O1-overflow"), parse_case("mlp-pp2-fp16-O1")]
    assert calibration.healthy(cases, "3.3.1") == cases[1:]


def test_calibrate_proposes_bounds_and_changes_none(tmp_path, capsys):
    before, output = DEFAULT_FILE.read_bytes(), tmp_path / "new.toml"
    words = ["mlp-bf16-O1", "--seeds=2", "--holdout=1", "--jobs=1", f"--results={tmp_path}"]
    assert main(["calibrate", *words, f"--output={output}"]) == 0
    assert "# False alarms: 0 in 1 healthy runs" in capsys.readouterr().out
    assert "[model.mlp.bf16.O1]" in output.read_text()
    assert 1e-3 < load_tolerances(output).bounds("bf16", "O1", "mlp")["gradient"] < 0.3
    assert DEFAULT_FILE.read_bytes() == before


def test_bounds_that_are_too_tight_give_false_alarms(tmp_path, capsys):
    (tight := tmp_path / "tight.toml").write_text("model.mlp.bf16.O1.gradient = 1e-6")
    words = ["mlp-bf16-O1", "--seeds=0", "--holdout=1", f"--results={tmp_path}"]
    assert main(["calibrate", *words, f"--tolerances={tight}"]) == 1
    assert "# False alarms: 1 in 1" in (shown := capsys.readouterr().out)
    assert f" --seed {calibration.FIRST_HOLDOUT_SEED}" in shown
    assert "gradients/mismatch" in shown


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--margin=0.5"], "--margin 0.5 must be from 1"),
        (["--margin=nan"], "--margin nan must be from 1"),
        (["--seeds=0", "--holdout=0"], "nothing to do"),
        (["--output=pyproject.toml"], "must be a new file"),
        (["mlp-pp2-fp16-O1-overflow"], "known bug"),
    ],
)
def test_bad_usage_is_refused(words, cause, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").touch()
    assert main(["calibrate", *words]) == 2
    assert cause in capsys.readouterr().err
