"""Loads the folders in known_bugs/, and labels the findings that those bugs explain."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from ampcheck.cases.case import Case
from ampcheck.cases.description import RunDescription
from ampcheck.cases.support import other_layout
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import UsageError
from ampcheck.known_bugs.entry import SEVERITIES as SEVERITIES
from ampcheck.known_bugs.entry import KnownBug as KnownBug
from ampcheck.known_bugs.entry import read_bug
from ampcheck.known_bugs.ops import OpSign
from ampcheck.known_bugs.signs import Sign
from ampcheck.own_suite import known_bugs_folder
from ampcheck.paddle_versions import RELEASES, is_within
from ampcheck.text import did_you_mean

BUGS_BY_ID = {bug.id: bug for bug in map(read_bug, sorted(known_bugs_folder().glob("*/bug.toml")))}
OP_BUGS = tuple(bug for bug in BUGS_BY_ID.values() if bug.op_signs and not bug.signs)
"""The bugs that only the op sweep meets. docs/ops.md lists them."""
KNOWN_BUGS = tuple(bug for bug in BUGS_BY_ID.values() if bug.signs or not bug.op_signs)
"""All the others. docs/paddle-bugs.md lists them."""

_NO_LONGER = "no longer shows"


def explain(
    verdict: Verdict,
    run: RunDescription,
    version: str,
    patches: Collection[str] = (),
    fixed: Collection[str] = (),
) -> None:
    """Label the findings that a known bug explains. `conclude` then decides the outcome.

    A bug explains nothing once its patch is applied, or once it is `fixed` in this Paddle.
    """
    signs = _signs(run, version, {*patches, *fixed})
    shown = _shown(verdict, run, signs)
    # A finding that is one bug's symptom and another's aftermath belongs to the first.
    explained = [*shown, *((sign, sign.consequences(found, verdict)) for sign, found in shown)]

    def bug_behind(finding: Finding) -> str | None:
        return next((sign.bug for sign, found in explained if finding in found), None)

    verdict.findings = [replace(found, known_bug=bug_behind(found)) for found in verdict.findings]
    if not all(finding.known_bug for finding in verdict.findings):
        return
    # A patch, or a bug that spoils the run, can keep another bug from showing.
    if not patches and not any(sign.spoils_the_run for sign, _ in shown):
        due = {sign.bug for sign in signs if sign.is_due(run) and _was_tested(sign, verdict)}
        verdict.notes += [
            f"Known bug {name} {_NO_LONGER} in Paddle {version}: if it is fixed, add it to the "
            "setting fixed_bugs, so that its return fails."
            for name in sorted(due.difference(sign.bug for sign, _ in shown))
        ]


def fixed_bug_notes(verdicts: Iterable[Verdict]) -> list[str]:
    return sorted({note for verdict in verdicts for note in verdict.notes if _NO_LONGER in note})


def check_ids(fixed: Iterable[str]) -> None:
    """Refuse an unknown id in `fixed_bugs`, since the bug that was meant would stay excused."""
    for name in fixed:
        if name not in BUGS_BY_ID:
            raise UsageError(
                f"fixed_bugs has {name!r}, which is no known bug.{did_you_mean(name, BUGS_BY_ID)} "
                "docs/paddle-bugs.md lists the ids."
            )


def due_in(run: RunDescription, version: str) -> list[KnownBug]:
    """Return the bugs that this training run is certain to show."""
    return [BUGS_BY_ID[name] for name in dict.fromkeys(sign.bug for sign in _due(run, version))]


def expects_hang(run: RunDescription, version: str, absent: Collection[str] = ()) -> bool:
    return any(sign.hangs for sign in _due(run, version, absent))


def fixes_for(run: RunDescription, version: str) -> tuple[str, ...]:
    """Return the patches for every known bug that this training run can meet."""
    names = dict.fromkeys(sign.bug for sign in _signs(run, version) if not sign.contracts)
    return tuple(name for name in names if BUGS_BY_ID[name].has_fix)


def is_spoiled(
    run: RunDescription, version: str = RELEASES[-1], absent: Collection[str] = ()
) -> bool:
    """Return whether a bug is certain to leave the rest of this run untested."""
    return any(sign.spoils_the_run for sign in _due(run, version, absent))


def has_spoiled(
    verdict: Verdict, run: RunDescription, version: str, absent: Collection[str] = ()
) -> bool:
    """Return whether known bugs have certainly spoiled this run, and explain all its findings."""
    explained, is_spoiled = [], False
    for sign, found in _shown(verdict, run, _signs(run, version, absent)):
        if sign.is_beyond_noise(run):
            explained += [*found, *sign.consequences(found, verdict)]
            is_spoiled |= sign.spoils_the_run
    return is_spoiled and all(finding in explained for finding in verdict.findings)


def op_signs(version: str, absent: Collection[str] = ()) -> list[OpSign]:
    """Return the signs of the ops' bugs in this Paddle. Those for any op come last."""
    bugs = [bug for bug in BUGS_BY_ID.values() if bug.id not in absent and bug.is_in(version)]
    signs = [sign for bug in bugs for sign in bug.op_signs if is_within(version, sign.versions)]
    return sorted(signs, key=lambda sign: not sign.ops)


def _signs(run: RunDescription, version: str, absent: Collection[str] = ()) -> list[Sign]:
    bugs = [bug for bug in KNOWN_BUGS if bug.id not in absent and bug.shows_in(version)]
    return [sign for bug in bugs for sign in bug.signs if any(map(sign.hits, _layouts(run, sign)))]


def _due(run: RunDescription, version: str, absent: Collection[str] = ()) -> list[Sign]:
    signs = (sign for sign in _signs(run, version, absent) if not sign.contracts)
    return [sign for sign in signs if any(map(sign.is_due, _layouts(run, sign)))]


def _layouts(run: RunDescription, sign: Sign) -> list[RunDescription]:
    """Return the run, and the layout that saves its checkpoint if the sign can show there.

    Under `resave` that layout's steps are not judged, so only a crash shows.
    """
    counts = run.has("relayout") or (run.has("resave") and sign.codes[0].startswith("run/"))
    other = other_layout(run) if counts and isinstance(run, Case) else None
    return [run, other] if other else [run]


def _shown(
    verdict: Verdict, run: RunDescription, signs: list[Sign]
) -> list[tuple[Sign, list[Finding]]]:
    """Return the signs that show in the verdict, each with its symptoms."""
    return [(sign, found) for sign in signs if (found := sign.symptoms(verdict, run, signs))]


def _was_tested(sign: Sign, verdict: Verdict) -> bool:
    if sign.contracts:
        return any(code in verdict.checks_run for code in sign.codes)
    return not sign.by_chance and len(verdict.losses) > sign.after_steps
