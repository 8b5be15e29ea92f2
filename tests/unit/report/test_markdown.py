from dataclasses import replace

from ampcheck.cases.names import Renames
from ampcheck.checks.verdict import Finding
from ampcheck.report.content import gather
from ampcheck.report.markdown import render_markdown
from ampcheck.report.scores import Scores, read_scores


def test_the_summary_holds_what_a_reviewer_needs(tmp_path, make_case, make_run, score_files):
    bug = Finding("scaler", "lost", "explained", known_bug="lost-scale")
    gather([make_run(make_case(), day=1)], Scores(), Renames(), tmp_path)
    run = make_run(
        make_case(error=0.008),
        make_case("mlp-fp32", "fail", findings=[bug, Finding("loss", "mismatch", "too high", 2)]),
        make_case("mlp-bf16-O1", "skip", notes=["no bf16 on this card"]),
    )
    text = render_markdown(gather([run], read_scores(*score_files), Renames(), tmp_path))
    for part in [
        "AMP suite failed",
        "**1 failed, 1 passed, 1 skipped**",
        "this project: **90.0%**",
        "auto-parallel: **41.5%**",
        "**1 of 3** caught; not caught: `was-missed, was-injection-crashed`",
        "| `mlp-fp32` | fail | `[loss/mismatch] step 2: too high` | `commit c0ffee20,",
        "ampcheck run mlp-fp32",
        "| `mlp-dp2-fp16-O1` | `gradient` | 0.002 | 0.008 | 80% | `commit c0ffee20,",
        "| `lost-scale` | unknown | 1 | `mlp-fp32` |",
        "| `no bf16 on this card` | 1 | `mlp-bf16-O1` |",
        "| `mlp-dp2-fp16-O1` | `gradient` | 80% |",
    ]:
        assert part in text
    assert text.index("too high") < text.index("<details open>") < text.index("Coverage")


def test_text_from_a_run_stays_text(make_case, make_run):
    case = replace(make_case(verdict="error", notes=["a|b\n```\n# @all"]), case="<b>")
    text = render_markdown(gather([make_run(case)], Scores(), Renames()))
    assert r"| `<b>` | error | ```` a\|b ``` # @all ```` |" in text
    assert "<code>&#60;b&#62;</code>" in text
    assert "\n````text\n<b>: error" in text


def test_thousands_of_long_failures_fit_in_a_comment(make_case, make_run):
    case = make_case(verdict="fail", notes=["`|" * 9000])
    cases = [replace(case, case=f"{number}{'<' * 300}") for number in range(2000)]
    text = render_markdown(gather([make_run(*cases)], Scores(), Renames()))
    assert len(text) < 65_536
    assert "2000 failed" in text
    assert "And 1985 more" in text
    assert case.command in text
