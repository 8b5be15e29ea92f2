"""Renders the summary for a pull request. Text from a run is put in code spans or blocks."""

import re
from collections.abc import Sequence

from ampcheck.checks.verdict import Verdict
from ampcheck.known_bugs import BUGS_BY_ID, SEVERITIES
from ampcheck.report import digest
from ampcheck.report.content import Report
from ampcheck.report.history import point_name
from ampcheck.report.scores import Scores
from ampcheck.report.terminal import describe_commits, describe_failure, describe_setting, headline

# With these limits the summary fits GitHub's 65,536 characters for a comment.
_COMMENT_CHARACTERS = 60_000
_MAX_ROWS = 15
_SPAN_CHARACTERS = 240
_BLOCK_CHARACTERS = 4000
_FAILURES_IN_FULL = 8

_ICONS = {"passed": "✅", "failed": "❌", "incomplete": "⚠️"}


def render_markdown(report: Report) -> str:
    run = report.run
    problems = digest.problems(run.cases)
    patched = ", with Paddle patched" if run.patches else ""
    blocks = [
        f"## {_ICONS[run.status]} {headline(run)}{patched}",
        f"**{digest.count_outcomes(run.cases)}** in {run.seconds:.0f} s: "
        + _code(", ".join(filter(None, [describe_commits(run), describe_setting(run)]))),
        _failures(report),
        _table(
            "Inconclusive",
            ["Case", "What is missing"],
            [[_cell(c.case), _cell(_first_finding(c))] for c in digest.inconclusive(run.cases)],
        ),
        *(_details(case, is_open=case is problems[0]) for case in problems[:_FAILURES_IN_FULL]),
        *(f"> ⚠️ {_code(warning)}" for warning in report.warnings),
        _scores(report.scores),
        _table(
            "Errors that jumped, still within bounds",
            ["Case", "Bound", "Usual error", "Jumped to", "Share of the bound", "Jumped at"],
            [
                [
                    *(_cell(jump.case), _cell(jump.bound)),
                    *(f"{jump.usual:.3g}", f"{jump.error:.3g}", digest.percent(jump.usage)),
                    _cell(point_name(report.trends.points[jump.since])),
                ]
                for jump in report.jumps
            ],
        ),
        _known_bugs(run.cases),
        _skipped(run.cases),
        _closest(run.cases),
    ]
    while sum(len(block) + 2 for block in blocks) > _COMMENT_CHARACTERS:
        blocks[blocks.index(max(blocks, key=len))] = "A long part is left out: see the HTML page."
    return "\n\n".join(filter(None, blocks)) + "\n"


def _scores(scores: Scores) -> str:
    lines = []
    if scores.coverage is not None:
        lines.append(f"- Coverage of this project: **{scores.coverage:.1f}%**")
    if paddle := scores.paddle_coverage:
        lines.append(f"- Coverage of Paddle's AMP and auto-parallel: **{paddle.percent:.1f}%**")
    if score := scores.fault_score:
        line = f"- Fault score: **{len(score.caught)} of {len(score.applicable)}** caught"
        if escaped := [fault.name for fault in score.applicable if fault.status != "caught"]:
            line += f"; not caught: {_code(digest.abridge(escaped, 5))}"
        lines.append(line)
    return "\n".join(lines)


def _failures(report: Report) -> str:
    trends, rows = report.trends, []
    for row, case in enumerate(report.run.cases):
        if digest.failures([case]):
            rows.append([_cell(case.case), case.verdict, _cell(_first_finding(case))])
            if failing := trends.failing(row):
                rows[-1].append(_cell(point_name(trends.points[failing.since])))
    since = ["Failing since"] if len(trends.points) > 1 else []
    return _table("Failures", ["Case", "Verdict", "First finding", *since], rows)


def _known_bugs(cases: Sequence[Verdict]) -> str:
    groups = digest.cases_by_known_bug(cases)
    severities = {name: BUGS_BY_ID[name].severity for name in groups if name in BUGS_BY_ID}
    rows = [
        [_cell(name), words, str(len(names)), _cell(digest.abridge(names))]
        for severity, words in {**SEVERITIES, "": "unknown"}.items()
        for name, names in groups.items()
        if severities.get(name, "") == severity
    ]
    return _table("Known bugs in Paddle, worst first", ["Bug", "Severity", "Count", "Cases"], rows)


def _first_finding(case: Verdict) -> str:
    return str(next(iter([*digest.leading_findings(case), *case.notes]), "no finding"))


def _details(case: Verdict, is_open: bool) -> str:
    text = describe_failure(case)
    if len(text) > _BLOCK_CHARACTERS:
        text = f"{text[:_BLOCK_CHARACTERS]}\n[...]\n{case.command[:_BLOCK_CHARACTERS]}"
    name = re.sub(r"[^\w -]", lambda match: f"&#{ord(match[0])};", _one_line(case.case))
    summary = f"<summary><code>{name}</code></summary>"
    return f"<details{' open' if is_open else ''}>{summary}\n\n{code_block(text)}\n\n</details>"


def code_block(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def _skipped(cases: Sequence[Verdict]) -> str:
    groups = digest.cases_by_skip_reason(cases).items()
    rows = [[_cell(why), str(len(names)), _cell(digest.abridge(names))] for why, names in groups]
    return _table("Skipped", ["Reason", "Count", "Cases"], rows)


def _closest(cases: Sequence[Verdict]) -> str:
    rows = []
    for case in digest.closest_to_bounds(cases, 5):
        bound, share = digest.worst_bound(case)
        rows.append([_cell(case.case), _cell(bound), digest.percent(share)])
    return _table("Closest to their bounds", ["Case", "Bound", "Share used"], rows)


def _table(title: str, headings: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    lines = [
        f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows[:_MAX_ROWS])
    ]
    if len(rows) > _MAX_ROWS:
        lines += ["", f"And {len(rows) - _MAX_ROWS} more: see the HTML page."]
    return "\n".join([f"### {title}", "", *lines])


def _cell(text: str) -> str:
    return _code(text).replace("|", r"\|")


def _code(text: str) -> str:
    text = _one_line(text) or "-"
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _SPAN_CHARACTERS else f"{text[:_SPAN_CHARACTERS]}..."


def _fence(text: str, minimum: int) -> str:
    """Return more backticks than `text` has in a row, so that it cannot end the code."""
    return "`" * max([minimum, *(len(run) + 1 for run in re.findall("`+", text))])
