"""Writes the generated part of docs/paddle-bugs.md from the registry of known bugs."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ampcheck.known_bugs import KNOWN_BUGS, SEVERITIES, KnownBug

PAGE = Path(__file__).parents[1] / "docs" / "paddle-bugs.md"
MARK = "<!-- tools/bug_docs.py writes the rest of this page from src/ampcheck/known_bugs/. -->"


def page() -> str:
    return "\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *_blocks()]) + "\n"


def _blocks() -> Iterator[str]:
    counts = Counter(bug.severity for bug in KNOWN_BUGS)
    yield f"## The {len(KNOWN_BUGS)} entries by severity"
    rows = [f"| {words} | {counts[severity]} |" for severity, words in SEVERITIES.items()]
    yield "\n".join(["| severity | entries |", "|---|--:|", *rows])
    for area, bugs in itertools.groupby(KNOWN_BUGS, lambda bug: bug.area):
        yield f"## {area}"
        for bug in bugs:
            yield from _section(bug)


def _section(bug: KnownBug) -> Iterator[str]:
    yield f"### {bug.id}"
    yield f"**{SEVERITIES[bug.severity].capitalize()}.** {bug.effect}"
    reproducer = f"[reproducer](reproducers/{bug.id.replace('-', '_')}.py)"
    items = {
        "Workaround": bug.workaround,
        "Cause": bug.cause,
        "Fix": bug.fix,
        "Device": bug.device,
        "Seen in": f"`{bug.case}`, {reproducer}." if bug.case else f"its {reproducer}.",
    }
    yield "\n".join(f"- **{label}:** {text}" for label, text in items.items() if text)


if __name__ == "__main__":
    PAGE.write_text(page())
