"""What the gate says: the terminal's text, and the comment, page and coverage file."""

import re

from ampcheck.cases.names import Renames
from ampcheck.gate import outputs
from ampcheck.gate.comparing import ALREADY_RED
from ampcheck.gate.coverage import cobertura, describe_coverage
from ampcheck.gate.decision import Gate
from ampcheck.report import digest
from ampcheck.report.content import gather
from ampcheck.report.markdown import render_markdown
from ampcheck.report.page import render_page
from ampcheck.report.results import Run
from ampcheck.report.scores import read_scores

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
        ("Worse than on the base", [case.case for case in digest.failures(run.cases)]),
        ("Red on the base too", digest.cases_by_skip_reason(run.cases).get(ALREADY_RED)),
        ("Mended", gate.mended),
    ):
        lines += [f"{title}: {digest.abridge(names, 5)}."] if names else []
    lines += gate.numbers.lines() if gate.selected else []
    return lines + describe_coverage(gate.coverage)


def files(gate: Gate, run: Run) -> dict[str, str | bytes]:
    report = gather([run], read_scores(None, None, None), Renames(None))
    text = "\n".join(
        [f"{headline(run)}.", *account(gate, run), f"Paddle commit {run.paddle_commit}"]
    )
    text = text[:_LONGEST_ACCOUNT]
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    comment = f"# {_HEADLINES[run.status]}\n\n{fence}text\n{text}\n{fence}\n\n"
    contents: dict[str, str | bytes] = {
        outputs.COMMENT: comment + render_markdown(report),
        outputs.PAGE: render_page(report),
    }
    if gate.coverage:
        contents[outputs.COVERAGE] = cobertura(gate.coverage)
    return contents
