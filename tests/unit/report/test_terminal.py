import math
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from ampcheck.checks.verdict import Culprit, Cure, Finding, Verdict
from ampcheck.report.digest import count_outcomes, percent
from ampcheck.report.terminal import (
    describe_commits,
    describe_failure,
    describe_script,
    plot_curves,
    summary_lines,
)


def test_the_plot_shows_where_the_curves_diverge():
    lines = plot_curves([9.0, 9.0, math.nan], [9.0, 0.0, 0.0], steps=[10, 20, 30]).splitlines()
    assert lines[:2] == ["    nan/inf |      x", "          9 |o  x"]
    assert lines[10] == "          0 |   .  ."
    assert lines[12].split() == ["step", "10", "30"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(), max_size=90), st.lists(st.floats(), max_size=90))
def test_any_curves_give_a_small_ascii_plot(losses, baseline):
    plot = plot_curves(losses, baseline)
    assert plot.isascii()
    assert 1 <= len(plot.splitlines()) <= 14
    assert max(map(len, plot.splitlines())) <= 80


def test_a_failure_gives_the_finding_its_place_the_command_and_then_the_rest(make_case):
    findings = [Finding("a", "b", "unrelated", known_bug="lost-scale")]
    findings += [Finding("loss", "mismatch", "2.1 against 2", step) for step in range(16)]
    notes = ["fp16 headroom: much", "See tp."]
    case = make_case(verdict="fail", findings=findings, notes=notes, log_dir="logs/x")
    text = describe_failure(case)
    parts = ["step 0: 2.1", "See tp.", case.command, "logs/x", "step 3", "unrelated", "headroom"]
    assert sorted(parts, key=text.index) == parts
    assert "fp32 baseline" in text
    assert "14 more findings" in describe_failure(replace(case, findings=findings * 2))
    assert describe_failure(Verdict("c", "error")) == "c: error"


def test_a_culprit_is_followed_by_its_cure(make_case):
    findings = [Finding("culprit", "overflow", "in matmul"), Finding("loss", "nan", "not finite")]
    case = make_case(verdict="fail", findings=findings, culprit=Culprit("overflow", "matmul"))
    text = describe_failure(replace(case, cure=Cure("bf16 for fp16", 'dtype="bfloat16"')))
    parts = ["in matmul", "Cure: bf16 for fp16", 'dtype="bfloat16"', case.command, "not finite"]
    assert sorted(parts, key=text.index) == parts


def test_a_passing_script_gets_a_short_summary_of_its_own(make_run):
    script = Verdict("train.py", "pass", kind="script", layout="dp2", precision="bf16-O2")
    script.checks_run, script.not_checked = ["loss", "gradients"], {"tied": "none is shared"}
    assert describe_script(script).splitlines() == [
        "pass  train.py (dp2 bf16-O2)",
        "  2 checks ran. `ampcheck report` lists them.",
    ]
    assert summary_lines(make_run(script))[-1] == "Script passed"


def test_a_failing_script_gives_its_cause_first_and_folds_the_consequences():
    findings = [
        Finding("scaler", "unscaled", "the loss is not scaled"),
        Finding("loss", "mismatch", "too high", facts={"follows": "scaler/unscaled"}),
        Finding("clearing", "missing", "never cleared"),
    ]
    script = Verdict("train.py", "fail", kind="script", findings=findings, notes=["Scale it."])
    assert describe_script(script).splitlines()[1:] == [
        "  [scaler/unscaled] the loss is not scaled",
        "    Probably its consequences: loss/mismatch",
        "  Scale it.",
        "  [clearing/missing] never cleared",
    ]


def test_passes_with_a_fix_are_counted_apart(make_case):
    cases = [make_case(), make_case(patches=["main-grad-not-unscaled"]), make_case(patches=["x"])]
    assert count_outcomes(cases) == "2 passed, 1 passed with a fix"


def test_shares_on_either_side_of_the_bound_never_read_the_same():
    shares = [0.994, 0.997, 0.99999, 1.0, 1.00001, 1.003]
    assert list(map(percent, shares)) == ["99%", "99.7%", "99.9%", "100%", "100.1%", "100.3%"]


def test_only_the_hash_of_a_commit_is_shortened(make_run):
    run = make_run(commit="release-candidate", paddle_commit="a" * 40 + "+changes")
    assert describe_commits(run) == "commit release-candidate, Paddle's commit aaaaaaaaaa+changes"


def test_the_summary_groups_skips_and_bugs_and_ranks_the_passes(make_case, make_run):
    bug = [Finding("a", "b", "c", known_bug="lost-scale")] * 2
    run = make_run(
        make_case("mlp-fp32"),
        make_case("mlp-bf16-O1", error=0.009),
        make_case("mlp-fp16-O1", "fail", error=0.5),
        make_case("mlp-fp16-O2", "known-bug", findings=bug),
        *(make_case(f"mlp-dp{n}-fp32", "skip", notes=["too few GPUs"]) for n in (2, 4, 6, 8)),
    )
    assert summary_lines(run) == [
        "device cpu, Paddle 3.3.1, seed 0",
        "1 failed, 2 passed, 1 with a known bug, 4 skipped in 10 s",
        "skipped 4, too few GPUs: mlp-dp2-fp32, mlp-dp4-fp32, mlp-dp6-fp32 and 1 more",
        "known bugs in Paddle: lost-scale; see `ampcheck report`",
        "closest to their bounds:",
        "  mlp-bf16-O1   90% of the gradient bound",
        "  mlp-fp32      20% of the gradient bound",
        "AMP suite failed",
    ]
    assert summary_lines(make_run())[1:] == [
        "no cases in 10 s",
        "AMP suite incomplete: nothing was judged, as no case ran",
    ]
