"""What the gate says: the terminal's text, and the comment, page and coverage file."""

import re
from pathlib import Path

from ampcheck.cases.names import Renames
from ampcheck.files import write_atomically
from ampcheck.gate.comparing import ALREADY_RED
from ampcheck.gate.coverage import cobertura, describe_coverage
from ampcheck.gate.decision import Gate
from ampcheck.report import digest
from ampcheck.report.content import gather
from ampcheck.report.markdown import render_markdown
from ampcheck.report.page import render_page
from ampcheck.report.results import Run
from ampcheck.report.scores import read_scores

COMMENT, PAGE, COVERAGE = "comment.md", "report.html", "coverage.xml"
_HEADLINES = {
    "passed": "This change may merge",
    "failed": "This change must not merge",
    "incomplete": "This change was not tested",
}
_LONGEST_ACCOUNT = 5000  # with the suite's summary, it must fit a comment on GitHub


def headline(run: Run) -> str:
    return _HEADLINES[run.status] + (f": {run.gap}" if run.status == "incomplete" else "")


def account(gate: Gate, run: Run) -> list[str]:
    lines = [gate.choice] if gate.choice else []
    if run.cases:
        lines.append(f"Against the base: {digest.count_outcomes(run.cases)}.")
    for title, names in (
        ("Worse than on the base", [one.case for one in digest.failures(run.cases)]),
        ("Red on the base too", digest.cases_by_skip_reason(run.cases).get(ALREADY_RED)),
        ("Mended", gate.mended),
    ):
        lines += [f"{title}: {digest.abridge(names, 5)}."] if names else []
    lines += gate.numbers.lines() if gate.selected else []
    return lines + describe_coverage(gate.coverage)


def write_outputs(gate: Gate, run: Run, folder: Path) -> None:
    report = gather([run], read_scores(None, None, None), Renames(None))
    text = "\n".join([*account(gate, run), f"Paddle commit {run.paddle_commit}"])
    text = text[:_LONGEST_ACCOUNT]
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    comment = f"# {_HEADLINES[run.status]}\n\n{fence}text\n{text}\n{fence}\n\n"
    write_atomically(folder / COMMENT, comment + render_markdown(report))
    write_atomically(folder / PAGE, render_page(report))
    if gate.coverage:
        write_atomically(folder / COVERAGE, cobertura(gate.coverage))
