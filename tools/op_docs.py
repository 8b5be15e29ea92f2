"""Writes the generated part of docs/ops.md from the table of ops and the registry of their bugs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ampcheck.known_bugs import BUGS_BY_ID, OP_BUGS, SEVERITIES, KnownBug
from ampcheck.ops.table import OUT_OF_REACH
from ampcheck.ops.verdicts import RESHARD
from ampcheck.paddle_versions import RELEASES

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
MARK = "<!-- tools/op_docs.py writes the rest of this page. -->"


def page() -> str:
    by_op: dict[str, dict[str, KnownBug]] = {}
    for bug in BUGS_BY_ID.values():
        for op in (op for sign in bug.op_signs for op in sign.ops or [RESHARD]):
            by_op.setdefault(op, {})[bug.id] = bug
    ops = [
        (f"`{op}`", "<br>".join(map(_link, by_op[op].values())))
        for op in sorted(by_op, key=str.casefold)
    ]
    unreached = [
        (", ".join(f"`{op}`" for op in OUT_OF_REACH if OUT_OF_REACH[op] == why), why)
        for why in dict.fromkeys(OUT_OF_REACH.values())
    ]
    blocks = [
        PAGE.read_text().partition(MARK)[0] + MARK,
        "## Rules and list entries that no sample reaches",
        _table(("op", "why"), unreached),
        "## Ops with known bugs",
        "`F` is `paddle.nn.functional`, and `incubate` is `paddle.incubate.nn.functional`.",
        _table(("op", "bugs"), ops),
        "## The bugs",
        *map(_section, OP_BUGS),
    ]
    return "\n\n".join(blocks) + "\n"


def _link(bug: KnownBug) -> str:
    file = "" if bug in OP_BUGS else "paddle-bugs.md"
    return f"[{bug.title}]({file}#{bug.id}) ({SEVERITIES[bug.severity]})"


def _section(bug: KnownBug) -> str:
    only = "" if len(bug.releases) == len(RELEASES) else f" In {', '.join(bug.releases)}."
    items = {"Workaround": bug.workaround, "Cause": f"{bug.cause} Fix: {bug.fix}"}
    items["Reproducer"] = f"[reproducer.py](../known_bugs/{bug.id}/reproducer.py)"
    lines = (f"- **{label}:** {text}" for label, text in items.items())
    return "\n".join([f"### {bug.id}", "", bug.effect + only, "", *lines])


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


if __name__ == "__main__":
    PAGE.write_text(page())
