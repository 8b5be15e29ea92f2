"""Writes the generated part of docs/paddle-bugs.md from the registry of known bugs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ampcheck.known_bugs import KNOWN_BUGS, SEVERITIES, KnownBug
from ampcheck.paddle_versions import RELEASES

PAGE = Path(__file__).parents[1] / "docs" / "paddle-bugs.md"
MARK = "<!-- tools/bug_docs.py writes the rest of this page from known_bugs/. -->"


def page() -> str:
    return "\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *_blocks()]) + "\n"


def _blocks() -> Iterator[str]:
    yield "## Bugs by release"
    counts = [
        Counter(bug.severity for bug in KNOWN_BUGS if bug.is_in(release)) for release in RELEASES
    ]
    rows = [[words, *(count[key] for count in counts)] for key, words in SEVERITIES.items()]
    yield _table("severity", [*rows, ["all", *(count.total() for count in counts)]])
    yield (
        "These came or went between two releases. Each one that came is a regression in Paddle, "
        "or a bug in a new feature. Every other bug is in all these releases."
    )
    changed = [bug for bug in KNOWN_BUGS if not all(_presence(bug))]
    yield _table("bug", map(_row, sorted(changed, key=_presence, reverse=True)))
    for area in sorted({bug.area for bug in KNOWN_BUGS}):
        yield f"## {area}"
        bugs = [bug for bug in KNOWN_BUGS if bug.area == area]
        for bug in sorted(bugs, key=lambda bug: list(SEVERITIES).index(bug.severity)):
            yield from _section(bug)


def _presence(bug: KnownBug) -> list[bool]:
    return [bug.is_in(release) for release in RELEASES]


def _row(bug: KnownBug) -> list[str]:
    return [f"[{bug.id}](#{bug.id})", *("yes" if is_in else "" for is_in in _presence(bug))]


def _table(subject: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [[subject, *RELEASES], ["---", *["--:"] * len(RELEASES)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _section(bug: KnownBug) -> Iterator[str]:
    yield f"### {bug.id}"
    yield f"**{SEVERITIES[bug.severity].capitalize()}.** {bug.effect}"
    places = [f"`{bug.case}`"] if bug.case else []
    places += [f"the contract `{name}`" for name in bug.contracts]
    places.append(f"its [reproducer](../known_bugs/{bug.id}/reproducer.py)")
    items = {
        "Workaround": bug.workaround,
        "Cause": bug.cause,
        "Fix": bug.fix,
        "Device": bug.device,
        "Seen in": f"{', '.join(places)}.",
    }
    yield "\n".join(f"- **{label}:** {text}" for label, text in items.items() if text)


if __name__ == "__main__":
    PAGE.write_text(page())
