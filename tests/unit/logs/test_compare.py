import json
import math
from xml.etree import ElementTree

import pytest

from ampcheck.tolerances import load_tolerances


def run_of(steps, **changes):
    return {step: changes.get(f"at{step}", 2.0) for step in steps}


FULL = run_of(range(1, 13))
TOLERANCE = ("--rtol", 0.25, "--atol", 0.125)


@pytest.fixture
def compare(command, save):
    def compare(baseline, candidate, *options):
        for name, curve in (("a.csv", baseline), ("b$_$.csv", candidate)):
            save("step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in curve.items()), name)
        return command("compare", "a.csv", "b$_$.csv", *options)

    return compare


def test_two_formats_are_aligned_by_step(command, formats):
    status, out, err = command("compare", formats / "workerlog.0", formats / "megatron.log")
    assert status == 0
    assert out.startswith("pass: compared 11 steps")
    assert "1 only in the baseline" in out
    assert "steps go back" in err


@pytest.mark.parametrize(
    ("options", "dtype", "level"),
    [
        ([], "bf16", "O1"),
        (["--dtype", "Float16", "--level", "o2"], "fp16", "O2"),
        (["--dtype", "fp32"], "fp32", None),
    ],
)
def test_the_bound_is_the_suites(compare, options, dtype, level):
    bounds = load_tolerances().bounds(dtype, level)
    bound = bounds["loss_atol"] + 2 * bounds["loss_rtol"]
    assert compare(FULL, run_of(FULL, at5=2 + 0.99 * bound), *options)[0] == 0
    status, out, _ = compare(FULL, run_of(FULL, at5=2 - 1.01 * bound), *options)
    assert status == 1
    assert "[loss/mismatch] step 5" in out
    assert "x candidate" in out


def test_a_projects_own_bounds_apply(compare, save):
    save("[tool.ampcheck.tolerances.bf16.O1]\nloss_atol = 1.0", "pyproject.toml")
    assert compare(FULL, run_of(FULL, at5=2.5))[0] == 0
    assert compare(FULL, run_of(FULL, at5=2.5), "--level", "O2")[0] == 1


def test_rtol_and_atol_replace_the_suites(compare):
    candidate = run_of(FULL, at5=2.5)
    assert compare(FULL, candidate, "--rtol", 0.25, "--atol", 0)[0] == 0
    assert compare(FULL, candidate, "--rtol", 0, "--atol", 0.5)[0] == 0
    assert compare(FULL, candidate, "--rtol", 0, "--atol", 0.49)[0] == 1
    assert compare(FULL, FULL, "--rtol", 0, "--atol", 0)[0] == 0


@pytest.mark.parametrize(
    ("baseline", "candidate", "status", "message"),
    [
        (FULL, run_of(FULL, at5=math.nan), 1, "[loss/not-finite] step 5"),
        (FULL, run_of(range(14), at0=math.inf), 1, "[loss/not-finite] step 0"),
        (run_of(FULL, at5=math.nan), run_of(FULL, at5=math.nan), 2, "baseline's loss is nan"),
        (FULL, run_of(range(1, 12)), 1, "[loss/incomplete] step 11"),
        (FULL, run_of([1]), 1, "compared 1 step "),
        (run_of(range(1, 12)), FULL, 2, "the baseline stopped early"),
        (FULL, run_of(range(20, 30)), 2, "no steps in common"),
        (FULL, run_of(range(9, 13)), 2, "too little overlap: 4 steps compared"),
        (run_of(range(9, 13)), FULL, 2, "too little overlap"),
        (FULL, run_of([1, 2, 3, 12]), 2, "too little overlap"),
        (FULL, run_of([6, 12]), 2, "too little overlap"),
        (run_of([1]), run_of([1]), 2, "too little overlap"),
        (run_of(range(1, 36)), run_of([1, 10, 20, 30]), 0, "compared 4 steps"),
        (run_of(range(0, 201, 10)), run_of(range(0, 201, 25)), 0, "compared 5 steps"),
        (run_of([1, 2, 4, 8, 16, 999]), run_of([1, 2, 4, 8, 16, 999]), 0, "compared 6 steps"),
    ],
)
def test_what_passes_under_any_tolerance(compare, baseline, candidate, status, message):
    actual, out, err = compare(baseline, candidate, "--atol", 1e9)
    assert actual == status
    assert message in out + err


@pytest.mark.parametrize("mark", [0.0, -1.0])
def test_an_early_stages_placeholder_is_no_loss(compare, mark):
    stage = dict.fromkeys(FULL, mark)
    for baseline, candidate in [(stage, stage), (stage, FULL), ({0: 5, **stage}, stage)]:
        status, _, err = compare(baseline, candidate)
        assert status == 2
        assert "the last stage's log" in err
    assert compare(FULL, stage)[0] == 1


@pytest.mark.parametrize("end", [99, 0])
def test_a_jump_after_the_last_shared_step_is_no_pass(compare, end):
    baseline, candidate = run_of(range(100, 1001, 100)), run_of(range(10, 1091, 10), at1090=end)
    status, _, err = compare(baseline, candidate)
    assert status == 2
    assert f"jumps to {end} at step 1090" in err
    assert compare(baseline, candidate, "--until", 1000)[0] == 0


@pytest.mark.parametrize(
    ("baseline", "candidate", "advice"),
    [
        (range(100, 1001, 100), range(30, 1001, 30), "every 100 and every 30 steps"),
        (range(10, 101, 10), range(9, 100, 10), "--shift 1."),
        (range(1, 13), range(9, 13), "--from 9."),
        ([0, 7, 9, 20, 24, 39, 47, 60], [2, 5, 13, 19, 33, 35, 52, 59], "scan_history"),
    ],
)
def test_poor_overlap_gets_advice_that_fits(compare, baseline, candidate, advice):
    status, _, err = compare(run_of(baseline), run_of(candidate))
    assert status == 2
    assert advice in err
    assert ("--shift" in err) == advice.startswith("--")


def test_steps_can_be_shifted_and_limited(compare):
    assert compare(FULL, run_of(range(12)))[0] == 1
    assert compare(FULL, run_of(range(12)), "--shift", 1)[0] == 0
    assert "compared 4 steps" in compare(FULL, run_of(range(9, 13)), "--from", 9)[1]
    assert compare(run_of(range(1, 7)), run_of(FULL, at7=9), "--until", 6)[0] == 0


def test_json_is_strict_and_whole(compare):
    status, out, _ = compare(FULL, run_of(FULL, at3=3, at5=math.nan), "--json")
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["verdict"], result["version"]) == (1, "fail", 1)
    assert (result["steps_compared"], result["steps_outside"]) == (12, 2)
    assert (result["first_outside"]["step"], result["worst"]["candidate"]) == (3, "nan")
    assert [finding["kind"] for finding in result["findings"]] == ["mismatch", "not-finite"]


def test_a_long_curve_is_judged_at_every_step(compare, monkeypatch):
    monkeypatch.setattr("ampcheck.logs.comparison.OUTLINE_POINTS", 10)
    result = json.loads(compare(run_of(range(99)), run_of(range(99), at37=3, at71=4), "--json")[1])
    assert (result["steps_compared"], result["first_step"], result["last_step"]) == (99, 0, 98)
    assert (result["first_outside"]["step"], result["worst"]["step"]) == (37, 71)


def test_an_option_given_twice_is_one_for_each_file(command, save):
    case = {"case": "a", "precision": "fp16-O2", "losses": [3, 2, 2], "baseline_losses": [3, 2, 1]}
    path = save(json.dumps([case]))
    assert command("compare", path, path, "--column", "baseline_losses")[0] == 0
    status, out, _ = command("compare", path, path, "--column=baseline_losses", "--column=")
    assert status == 1
    assert "for fp16 O2" in out
    assert "the loss is 2, the baseline's 1" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dtype", "int8"], "choose fp32, fp16 or bf16"),
        (["--level", "O3"], "choose O1 or O2"),
        (["--plot", "a.csv"], "must end in one of .png"),
        (["--until", "0"], "has no step from"),
        (["--shift", 10**30], "beyond any step"),
        (["--case", "a"] * 3, "once for both logs, or twice"),
    ],
)
def test_a_bad_option_is_explained(compare, options, message):
    status, out, err = compare(FULL, FULL, *options)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize("value", ["nan", "inf", "-1", "1%"])
def test_a_tolerance_is_a_finite_number(compare, capsys, value):
    with pytest.raises(SystemExit, match="2"):
        compare(FULL, FULL, f"--rtol={value}")
    assert "must be a finite number" in capsys.readouterr().err


def test_standard_input_can_be_only_one_of_the_logs(command):
    assert "only one of the two" in command("compare", "-", "-")[2]


def test_the_plot_shows_a_failure(compare, tmp_path):
    assert compare(FULL, run_of(FULL, at3=1e308, at5=math.nan), "--plot", "new/p.SVG")[0] == 1
    picture = (tmp_path / "new" / "p.SVG").read_text()
    assert ElementTree.fromstring(picture).tag.endswith("svg")
    assert "not-finite at step 5" in picture
