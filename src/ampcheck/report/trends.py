"""Aligns past runs by case, and finds when an error jumped or a case began to fail."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np
from numpy.typing import NDArray

from ampcheck.checks.verdict import Verdict
from ampcheck.report.history import OUTCOME_LETTERS, Point
from ampcheck.report.shards import final_results

ABSENT = "-"
_SKIPPED = OUTCOME_LETTERS["skip"]
_PASSED, _KNOWN_BUG, _FAILED, _ERROR = (
    ord(OUTCOME_LETTERS[outcome]) for outcome in ("pass", "known-bug", "fail", "error")
)

_RECENT_RUNS = 10
_RUNS_NEEDED_OF_OTHER_SEEDS = 3
_JUMP_FACTOR = 2.0
_JUMP_DEVIATIONS = 6.0
_JUMP_SHARE_OF_BOUND = 0.05


@dataclass(frozen=True)
class Jump:
    case: str
    bound: str
    usual: float
    error: float
    """The error in the run at which it jumped. `usage` is its share of today's bound."""
    usage: float
    since: int
    """The index of the first run at the new level."""
    is_new: bool
    """False once the new level has become the usual one."""


@dataclass(frozen=True)
class Failing:
    """The columns of a case's first failure, and of the last good run before it."""

    since: int
    last_good: int | None


class Trends:
    """Tables with a row for each current case and a column for each run, oldest first."""

    def __init__(
        self, points: Sequence[Point], cases: Sequence[Verdict], resolve: Callable[[str], str]
    ) -> None:
        self.points = points
        self._cases = cases
        shape = (len(cases), len(points))
        self.outcomes = np.full(shape, ord(ABSENT), np.uint8)
        self.seconds = np.full(shape, np.nan)
        self.errors: dict[str, NDArray[np.float64]] = {}
        self.former_names: list[list[str]] = [[] for _ in cases]

        rows = self._rows_by_name(resolve)
        for column, point in enumerate(points):
            self._fill_column(column, point, rows)

    def _fill_column(self, column: int, point: Point, rows: dict[str, int]) -> None:
        current = {case.case for case in self._cases}
        # Where a run has a case under two names, the current name is sorted last, so it counts.
        positions = final_results(
            (rows[name], entry.outcomes[index] == _SKIPPED, (number, index))
            for number, entry in enumerate(point)
            for index, name in sorted(enumerate(entry.cases), key=lambda item: item[1] in current)
            if name in rows
        )
        for number, entry in enumerate(point):
            indices = {row: index for row, (owner, index) in positions.items() if owner == number}
            source = np.array(list(indices.values()), int)
            target = np.array(list(indices), int), column
            self.outcomes[target] = np.frombuffer(entry.outcomes.encode(), np.uint8)[source]
            self.seconds[target] = np.array(entry.case_seconds, float)[source]
            for bound, errors in entry.errors.items():
                if bound not in self.errors:
                    self.errors[bound] = np.full(self.seconds.shape, np.nan)
                self.errors[bound][target] = np.array(errors, float)[source]

    def _rows_by_name(self, resolve: Callable[[str], str]) -> dict[str, int]:
        rows = {case.case: row for row, case in enumerate(self._cases)}
        stored = {name for point in self.points for entry in point for name in entry.cases}
        if others := sorted(stored - rows.keys()):
            resolved = {resolve(name): row for name, row in rows.items()} | rows
            for name in others:
                if (row := resolved.get(resolve(name))) is not None:
                    rows[name] = row
                    self.former_names[row].append(name)
        return rows

    def failing(self, row: int) -> Failing | None:
        """Find when a failing case began to fail, ignoring runs that omitted or skipped it."""
        outcomes = self.outcomes[row]
        if outcomes[-1] not in (_FAILED, _ERROR) or len(outcomes) == 1:
            return None
        good = np.flatnonzero(np.isin(outcomes, (_PASSED, _KNOWN_BUG)))
        bad = np.flatnonzero(np.isin(outcomes, (_FAILED, _ERROR)))
        if not good.size:
            return Failing(int(bad[0]), None)
        return Failing(int(bad[bad > good[-1]][0]), int(good[-1]))

    @cached_property
    def jumps(self) -> list[Jump]:
        """The jumps in raw error, which a changed tolerance neither causes nor hides."""
        seeds = [(point[0].seed, point[0].jitter) for point in self.points]
        same_seed = np.array([seed == seeds[-1] for seed in seeds[:-1]], bool)
        found = []
        for row, case in enumerate(self._cases):
            if case.verdict != "pass":
                continue
            passed = self.outcomes[row, :-1] == _PASSED
            for bound, error in case.errors.items():
                if not (error > 0 and case.usage.get(bound, 0.0) > 0):
                    continue
                past = self.errors[bound][row, :-1]
                usable = passed & np.isfinite(past)
                runs_needed = _RUNS_NEEDED_OF_OTHER_SEEDS
                if (usable & same_seed).any():
                    usable, runs_needed = usable & same_seed, 1
                errors, limit = np.append(past[usable], error), error / case.usage[bound]
                runs = np.append(np.flatnonzero(usable), len(past))
                for at, usual, is_new in _lasting_jumps(errors, limit, runs_needed):
                    size, since = float(errors[at]), int(runs[at])
                    found.append(Jump(case.case, bound, usual, size, size / limit, since, is_new))
        return sorted(found, key=lambda jump: -jump.usage)


def _lasting_jumps(
    errors: NDArray[np.float64], bound: float, runs_needed: int
) -> Iterator[tuple[int, float, bool]]:
    """Yield each jump's position, the usual error before it, and whether it is new."""
    lowest = np.minimum.accumulate(errors)
    may_be_high = errors > np.maximum(_JUMP_FACTOR * lowest, lowest + _JUMP_SHARE_OF_BOUND * bound)
    first = max([runs_needed, *_ends(~may_be_high)])
    level = 0.0
    for at in first + np.flatnonzero(may_be_high[first:]):
        if errors[at] <= _JUMP_FACTOR * level:
            continue
        before = errors[:at][-_RECENT_RUNS:].tolist()
        threshold = _jump_threshold(before, bound)
        if errors[at] > threshold and not _ends(errors[at:] <= threshold):
            level = errors[at]
            yield int(at), median(before), bool(median(errors[:-1][-_RECENT_RUNS:]) <= threshold)


def _ends(is_low: NDArray[np.bool_]) -> list[int]:
    """Return the low runs that end any earlier jump, as one of the next two is low too."""
    later = np.append(is_low, [False, False])
    return list(np.flatnonzero(is_low & (later[1:-1] | later[2:])).tolist())


def _jump_threshold(recent: list[float], bound: float) -> float:
    """Return the error above which a run has jumped, given the recent errors."""
    usual = median(recent)
    scatter = median(abs(value - usual) for value in recent)
    rise = max(_JUMP_DEVIATIONS * scatter, _JUMP_SHARE_OF_BOUND * bound)
    return max(_JUMP_FACTOR * usual, usual + rise)
