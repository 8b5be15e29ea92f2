"""Selects the tests that reach a change, and puts those likeliest to show a fault first."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck.gate.reach import ChangedRegion, mask
from ampcheck.gate.records import Record
from ampcheck.launch.lines import Lines, joined
from ampcheck.report import digest

# The score for being the first test to cover an edit, a path through its function, a path through
# its file, or a word of a test's name. It is multiplied by `_DECAY` for each further test.
_EDIT, _FUNCTION, _FILE, _WORD = 16.0, 8.0, 2.0, 1.0
_DECAY = 0.25
_MIN_SECONDS = 1.0
_ENOUGH_TESTS = 3
_KNOWN_BUG_COST_FACTOR = 4.0  # a known bug may hide a fault, so such tests run late


@dataclass(frozen=True)
class SelectedTests:
    tests: list[str]
    """In the order in which to run them."""
    reason_for_all: str = ""


def select(
    regions: Sequence[ChangedRegion],
    known: Mapping[str, Record],
    imported: Lines,
    reason_for_all: str = "",
    moved_fixes: Collection[str] = (),
) -> SelectedTests:
    """Select from `known`: each test's record on the Paddle that `regions` refer to."""
    for region in regions:
        if region.function is None or imported.get(region.path, 0) & mask(region.lines):
            reason_for_all = reason_for_all or (
                f"the change at {region.path}:{region.lines.start} is a new file, runs on import "
                "or removes a generator's last yield"
            )
    groups = _test_groups(known, regions, moved_fixes)
    reaching = [group for group in groups if group.reaches]
    rest = [
        group for group in groups if (reason_for_all or group.is_unmapped) and not group.reaches
    ]
    order = [*_best_first(reaching), *_best_first(rest)]
    return SelectedTests([test for group in order for test in group.tests], reason_for_all)


def thinly_reached(
    regions: Sequence[ChangedRegion], known: Mapping[str, Record], imported: Lines
) -> list[ChangedRegion]:
    """Return the edits inside functions that few tests with a verdict run, or none."""
    judged = [r.lines for r in known.values() if any(map(digest.was_judged, r.verdicts))]

    def runs(lines: Lines, region: ChangedRegion) -> bool:
        return bool(lines.get(region.path, 0) & mask(region.lines))

    return [
        region
        for region in regions
        if region.function and not runs(imported, region)
        if sum(runs(lines, region) for lines in judged) < _ENOUGH_TESTS
    ]


@dataclass(frozen=True)
class _TestGroup:
    """One test, or all those of a file that share their ranks."""

    tests: list[str]
    covered: set[tuple[float, object]]
    cost: float
    is_unmapped: bool
    """Whether it ran without recorded lines, in which case it may reach anything."""

    @property
    def reaches(self) -> bool:
        return any(weight == _EDIT for weight, _ in self.covered)


def _test_groups(
    known: Mapping[str, Record], regions: Sequence[ChangedRegion], moved_fixes: Collection[str]
) -> list[_TestGroup]:
    by_name: dict[str, list[Record]] = {}
    for test, record in known.items():
        name = test.partition("::")[0] if record.shares_ranks else test
        by_name.setdefault(name, []).append(record)
    groups = []
    for name, records in by_name.items():
        words = re.findall(r"[^\W_]+", name.rpartition("[")[2].rpartition("::")[2])
        lines = joined(record.lines for record in records)
        outcomes = {verdict.verdict for record in records for verdict in record.verdicts}
        covered = _covered_by(lines, regions) | {(_WORD, word) for word in words}
        # A fix replaces lines, so its tests may depend on code that they never run.
        fixes = {fix for record in records for v in record.verdicts for fix in v.patches}
        covered |= {(_EDIT, fix) for fix in fixes.intersection(moved_fixes)}
        cost = max(sum(record.seconds for record in records), _MIN_SECONDS)
        if "pass" not in outcomes:
            cost *= _KNOWN_BUG_COST_FACTOR
        is_unmapped = not lines and outcomes != {"skip"}
        groups.append(_TestGroup([record.test for record in records], covered, cost, is_unmapped))
    return groups


def _covered_by(lines: Lines, regions: Sequence[ChangedRegion]) -> set[tuple[float, object]]:
    covered: set[tuple[float, object]] = set()
    for region in regions:
        ran = lines.get(region.path, 0)
        covered.add((_FILE, (region.path, ran)))
        if ran & mask(region.lines):
            covered.add((_EDIT, region))
            covered.add((_FUNCTION, (region.path, ran & mask(region.function or region.lines))))
    return covered


def _best_first(groups: Sequence[_TestGroup]) -> list[_TestGroup]:
    """Order by new coverage per second."""
    columns = list(dict.fromkeys(item for group in groups for item in group.covered))
    covers = np.array([[item in group.covered for item in columns] for group in groups], float)
    scores = np.array([weight for weight, _ in columns])
    costs = np.array([group.cost for group in groups])
    order: list[int] = []
    for _ in groups:
        gains = covers @ scores / costs
        gains[order] = -1
        order.append(int(gains.argmax()))
        scores = np.where(covers[order[-1]], scores * _DECAY, scores)
    return [groups[index] for index in order]
