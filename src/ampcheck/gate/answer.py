"""Renders the gate's result: the terminal's text, the comment, the page and the coverage file."""

from ampcheck.cases.names import Renames
from ampcheck.gate import outputs
from ampcheck.gate.comparing import FAILS_ON_BASE
from ampcheck.gate.decision import Gate
from ampcheck.report import digest
from ampcheck.report.content import gather
from ampcheck.report.markdown import code_block, render_markdown
from ampcheck.report.page import render_page
from ampcheck.report.results import Run
from ampcheck.report.scores import Scores

_HEADLINES = {
    "passed": "This change may merge",
    "failed": "This change must not merge",
    "incomplete": "This change was not tested",
}
_MAX_SUMMARY_CHARACTERS = 5000  # with the suite's own, it must fit a comment on GitHub


def headline(run: Run) -> str:
    return _HEADLINES[run.status] + (f": {run.gap}" if run.status == "incomplete" else "")


def summary_lines(gate: Gate, run: Run) -> list[str]:
    lines = [gate.selection_summary] if gate.selection_summary else []
    if run.cases:
        lines.append(f"Against the base: {digest.count_outcomes(run.cases)}.")
    for title, names in (
        ("Worse than on the base", [case.case for case in digest.failures(run.cases)]),
        ("Failed on the base too", digest.cases_by_skip_reason(run.cases).get(FAILS_ON_BASE)),
        ("Fixed", gate.fixed),
    ):
        if names:
            lines.append(f"{title}: {digest.abridge(names, 5)}.")
    lines += gate.numbers.lines() if gate.selected else []
    lines += gate.coverage.describe() if gate.coverage else []
    lines += gate.mutation.describe() if gate.mutation else []
    return lines


def files(gate: Gate, run: Run) -> dict[str, str | bytes]:
    report = gather([run], Scores(), Renames(None))
    text = "\n".join(
        [f"{headline(run)}.", *summary_lines(gate, run), f"Paddle commit {run.paddle_commit}"]
    )
    comment = f"# {_HEADLINES[run.status]}\n\n{code_block(text[:_MAX_SUMMARY_CHARACTERS])}\n\n"
    contents: dict[str, str | bytes] = {
        outputs.COMMENT: comment + render_markdown(report),
        outputs.PAGE: render_page(report),
    }
    if gate.coverage:
        contents[outputs.COVERAGE] = gate.coverage.cobertura
    return contents
