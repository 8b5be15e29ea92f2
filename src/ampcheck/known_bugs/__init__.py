"""Turns the findings that Paddle's known bugs explain into expected failures.

Each area has its texts in AREA.toml and its signs in AREA.py. Keep a sign as narrow as it can be:
whatever it explains, no regression can turn red.
"""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import replace

from ampcheck.cases.case import Case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import UsageError
from ampcheck.known_bugs import (
    gradients,
    interfaces,
    ops,
    optimizers,
    production,
    scaling,
    schedules,
    state,
    static,
)
from ampcheck.known_bugs.entry import RELEASES, SEVERITIES, KnownBug, is_within, read_area
from ampcheck.known_bugs.signs import Sign

__all__ = [
    "BUGS_BY_ID",
    "KNOWN_BUGS",
    "OP_BUGS",
    "RELEASES",
    "SEVERITIES",
    "KnownBug",
    "check_ids",
    "due_in",
    "expects_hang",
    "explain",
    "fixed_bug_notes",
    "fixes_for",
    "has_spoiled",
    "is_spoiled",
    "meets_a_bug",
    "op_signs",
]

_AREAS = (scaling, gradients, optimizers, schedules, static, production, state, interfaces)
KNOWN_BUGS = tuple(bug for area in _AREAS for bug in read_area(area))
OP_BUGS = tuple(read_area(ops))
"""Those that the op sweep meets, and no case. docs/ops.md lists them."""
BUGS_BY_ID = {bug.id: bug for bug in (*KNOWN_BUGS, *OP_BUGS)}

_NO_LONGER = "no longer shows"


def explain(
    verdict: Verdict,
    case: Case,
    version: str,
    patches: Collection[str] = (),
    fixed: Collection[str] = (),
) -> None:
    """Label the findings that a known bug explains. `conclude` then decides the outcome.

    A bug explains nothing once its patch is applied, or once it is `fixed` in this Paddle.
    """
    signs = _signs(case, version, {*patches, *fixed})
    shown = _shown(verdict, case, signs)
    verdict.findings = [
        replace(finding, known_bug=next((b.id for b, _, found in shown if finding in found), None))
        for finding in verdict.findings
    ]
    if not all(finding.known_bug for finding in verdict.findings):
        return
    # A patch, or a bug that spoils the run, can keep another bug from showing.
    if not patches and not any(sign.spoils_the_run for _, sign, _ in shown):
        steps = len(verdict.losses)
        due = {bug.id for bug, sign in signs if sign.is_due(case) and steps > sign.after_steps}
        verdict.notes += [
            f"Known bug {name} {_NO_LONGER} in Paddle {version}: if it is fixed, add it to the "
            "setting fixed_bugs, so that its return fails."
            for name in sorted(due.difference(bug.id for bug, _, _ in shown))
        ]


def fixed_bug_notes(verdicts: Iterable[Verdict]) -> list[str]:
    return sorted({note for verdict in verdicts for note in verdict.notes if _NO_LONGER in note})


def check_ids(fixed: Iterable[str]) -> None:
    """A misspelt id would leave its fix unprotected."""
    for name in fixed:
        if name not in BUGS_BY_ID:
            nearest = difflib.get_close_matches(name, BUGS_BY_ID, 1, 0.4)
            hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
            raise UsageError(
                f"fixed_bugs has {name!r}, which is no known bug. {hint}"
                "docs/paddle-bugs.md lists the ids."
            )


def due_in(case: Case, version: str) -> list[KnownBug]:
    """The bugs that this case is certain to show."""
    return list(dict.fromkeys(bug for bug, sign in _signs(case, version) if sign.is_due(case)))


def meets_a_bug(case: Case, version: str) -> bool:
    return bool(due_in(case, version))


def expects_hang(case: Case, version: str, absent: Collection[str] = ()) -> bool:
    """Whether there is no use in waiting long for this case's ranks, once they are idle."""
    signs = [sign for _, sign in _signs(case, version, absent)]
    return any(sign.is_due(case) and "run/hung" in sign.symptom.codes for sign in signs)


def fixes_for(case: Case, version: str) -> tuple[str, ...]:
    """The patches for every known bug that the case can meet."""
    return tuple(dict.fromkeys(bug.id for bug, _ in _signs(case, version) if bug.has_fix))


def is_spoiled(case: Case) -> bool:
    """Whether a bug of the newest release leaves the rest of this case untested."""
    return any(sign.spoils_the_run and sign.is_due(case) for _, sign in _signs(case, RELEASES[-1]))


def has_spoiled(verdict: Verdict, case: Case, version: str, absent: Collection[str] = ()) -> bool:
    """Whether known bugs have surely ruined this run, and explain all its findings."""
    shown = _shown(verdict, case, _signs(case, version, absent))
    sure = [(sign, found) for _, sign, found in shown if sign.is_beyond_noise(case)]
    return any(sign.spoils_the_run for sign, _ in sure) and all(
        any(finding in found for _, found in sure) for finding in verdict.findings
    )


def op_signs(version: str, absent: Collection[str] = ()) -> list[tuple[str, ops.OpSign]]:
    """Each sign of an op's bug in this Paddle, with the bug's id."""
    present = [bug for bug in ops.OP_SIGNS if bug not in absent and BUGS_BY_ID[bug].is_in(version)]
    signs = [(bug, sign) for bug in present for sign in ops.OP_SIGNS[bug]]
    return [(bug, sign) for bug, sign in signs if is_within(version, sign.versions)]


def _signs(case: Case, version: str, absent: Collection[str] = ()) -> list[tuple[KnownBug, Sign]]:
    bugs = [bug for bug in KNOWN_BUGS if bug.id not in absent and bug.shows_in(version)]
    return [(bug, sign) for bug in bugs for sign in bug.signs if sign.hits(case)]


def _shown(
    verdict: Verdict, case: Case, signs: list[tuple[KnownBug, Sign]]
) -> list[tuple[KnownBug, Sign, list[Finding]]]:
    """The signs that show, each with the findings that it explains."""
    shown = []
    for bug, sign in signs:
        others = [other for its_bug, other in signs if its_bug is not bug]
        if found := sign.explained(verdict, bug.id, case, others):
            shown.append((bug, sign, found))
    return shown
