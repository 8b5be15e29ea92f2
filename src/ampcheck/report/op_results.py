"""Joins an op's trials with the known bugs, since a run draws only some trials of each op."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ampcheck.checks.verdict import Verdict
from ampcheck.known_bugs import BUGS_BY_ID, SEVERITIES
from ampcheck.paddle_versions import is_within
from ampcheck.record.placements import format_placements
from ampcheck.report.digest import known_bugs

_FAULTS = ("wrong", "crashes")


class Cell(NamedTuple):
    result: str
    """A fault that no bug explains, a bug's severity, "unproven", "unsupported" or "right"."""
    remark: str = ""


class _Trial(NamedTuple):
    precision: str
    result: str
    bug: str
    call: str


def bugs_of_op(case: Verdict, paddle_version: str) -> dict[str, list[str]]:
    """Return the op's bugs, whichever test found them, each with the calls that go wrong."""
    op, calls = case.case.removeprefix("op-"), defaultdict[str, list[str]](list)
    for bug in BUGS_BY_ID.values():
        if bug.is_in(paddle_version) and bug.id not in case.patches:
            signs = [sign for sign in bug.op_signs if is_within(paddle_version, sign.versions)]
            recorded = _recorded_calls(bug.id).get(op, [])
            if recorded or op in bug.calls or any(op in sign.ops for sign in signs):
                calls[bug.id] += [*filter(None, [bug.calls.get(op)]), *recorded]
    for trial in _trials(case):
        if trial.bug:
            calls[trial.bug].append(trial.call)
    return {name: list(dict.fromkeys(calls[name])) for name in [*calls, *known_bugs(case)]}


def cells_of_op(case: Verdict, bugs: Iterable[str], precisions: Sequence[str]) -> dict[str, Cell]:
    """Return the op's cell for each precision. A known bug marks all of them."""
    op, trials = case.case.removeprefix("op-"), _trials(case)
    faults = {(t.precision, t.result) for t in trials if t.result in _FAULTS and not t.bug}
    if not trials and case.verdict in ("fail", "error"):  # an early release stored no trials
        faults = {pair for pair in case.by_precision.items() if pair[1] in _FAULTS}
    worst_bug = min((_cell_of_bug(name, op) for name in bugs), key=_order, default=None)
    cells = {}
    for precision in precisions:
        counts = Counter(trial.result for trial in trials if trial.precision == precision)
        if fault := next((fault for fault in _FAULTS if (precision, fault) in faults), None):
            cells[precision] = Cell(fault)
        elif worst_bug:
            cells[precision] = worst_bug
        elif not counts and precision not in case.by_precision:
            continue
        elif not counts:
            cells[precision] = Cell("unproven", "no trial is stored")
        elif faults:
            cells[precision] = Cell("unproven", "fails in another precision")
        elif counts["withheld"] or case.verdict not in ("pass", "known-bug"):
            cells[precision] = Cell("unproven", "some trials gave no result")
        else:
            result = "unsupported" if counts["unsupported"] else "right"
            untried = len({trial.call for trial in trials}) - counts.total()
            remark = f"{counts.total()} tried" + (f", {untried} not" if untried > 0 else "")
            cells[precision] = Cell(result, remark)
    return cells


def _cell_of_bug(name: str, op: str) -> Cell:
    if (bug := BUGS_BY_ID.get(name)) is None:
        return Cell("known-bug")
    is_own = op in bug.calls or any(op in sign.ops for sign in bug.op_signs)
    return Cell(bug.severity, "" if is_own else "in a reshard")


def _order(cell: Cell) -> tuple[int, str]:
    return [*SEVERITIES, "known-bug"].index(cell.result), cell.remark


def _trials(case: Verdict) -> list[_Trial]:
    trials = []
    for name, text in case.results.items():
        if parts := re.fullmatch(r"(.*)\|([\w =,]+)\|([\w-]+)", name.removesuffix("|uneven")):
            arguments, placements, precision = parts.groups()
            result, _, bug = text.partition(":")[0].partition(" ")
            call = _call(arguments, placements, name.endswith("|uneven"))
            trials.append(_Trial(precision, result, bug, call))
    return trials


@functools.cache
def _recorded_calls(bug: str) -> dict[str, list[str]]:
    """Return the calls that are recorded to meet the bug, by op, the simplest first."""
    calls = defaultdict(list)
    for trial in sorted(BUGS_BY_ID[bug].wrong_trials, key=lambda trial: len(trial.placements)):
        calls[trial.op].append(_call(trial.arguments, trial.placements, trial.is_uneven))
    return calls


@functools.cache
def _call(arguments: str, placements: str, is_uneven: bool) -> str:
    """Spell out a trial's name, as in "(x, y) as [Shard(0)], [Replicate()]"."""
    *inputs, gradient = zip(*(axis.split() for axis in placements.split(",")), strict=True)
    placed = ", ".join(map(format_placements, inputs))
    parts = [f"({arguments.removeprefix(':').strip()}) as {placed}"]
    if set(gradient) != {"="}:
        words = ["R" if word == "=" else word for word in gradient]
        parts.append(f"its gradient as {format_placements(words)}")
    return "; ".join([*parts, "sizes that do not divide"] if is_uneven else parts)
