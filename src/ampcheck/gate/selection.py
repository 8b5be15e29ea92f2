"""Which tests reach a change, and the order in which they are likeliest to show a fault."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck.gate.reach import ChangedRegion, mask
from ampcheck.gate.records import Record
from ampcheck.launch.lines import Lines, joined

# What a test gains by being the first to run an edit, a path through its function or its file,
# or to have a word of its name. Each is worth `_FADING` times as much to the next test.
_EDIT, _FUNCTION, _FILE, _WORD = 16.0, 8.0, 2.0, 1.0
_FADING = 0.25
_LEAST_SECONDS = 1.0
_BEHIND_A_KNOWN_BUG = 4.0  # it may hide a fault, so its time counts this many times


@dataclass(frozen=True)
class Selection:
    tests: list[str]
    """Best first."""
    reason_for_all: str = ""


def select(
    regions: Sequence[ChangedRegion],
    known: Mapping[str, Record],
    imported: Lines,
    reason_for_all: str = "",
    moved_fixes: Collection[str] = (),
) -> Selection:
    """`known` has the record of every test on the Paddle whose lines the regions name."""
    for region in regions:
        if region.function is None or imported.get(region.path, 0) & mask(region.lines):
            reason_for_all = reason_for_all or (
                f"the change at {region.path}:{region.lines.start} is a new file, runs on import "
                "or removes a generator's last yield"
            )
    units = _units(known, regions, moved_fixes)
    reaching = [unit for unit in units if unit.reaches]
    rest = [unit for unit in units if (reason_for_all or unit.is_unmapped) and not unit.reaches]
    order = [*_best_first(reaching), *_best_first(rest)]
    return Selection([test for unit in order for test in unit.tests], reason_for_all)


@dataclass(frozen=True)
class _Unit:
    """One test, or all those of a file that share their ranks."""

    tests: list[str]
    traits: set[tuple[float, object]]
    cost: float
    is_unmapped: bool
    """It ran, but not on ranks whose lines are noted, so it may reach anything."""

    @property
    def reaches(self) -> bool:
        return any(weight == _EDIT for weight, _ in self.traits)


def _units(
    known: Mapping[str, Record], regions: Sequence[ChangedRegion], moved_fixes: Collection[str]
) -> list[_Unit]:
    groups: dict[str, list[Record]] = {}
    for test, record in known.items():
        name = test.partition("::")[0] if record.shares_ranks else test
        groups.setdefault(name, []).append(record)
    units = []
    for name, records in groups.items():
        words = re.findall(r"[^\W_]+", name.rpartition("[")[2].rpartition("::")[2])
        lines = joined(record.lines for record in records)
        outcomes = {verdict.verdict for record in records for verdict in record.verdicts}
        traits = _traits(lines, regions) | {(_WORD, word) for word in words}
        # A fix replaces lines, so its tests may depend on code that they never run.
        fixes = {fix for record in records for v in record.verdicts for fix in v.patches}
        traits |= {(_EDIT, fix) for fix in fixes.intersection(moved_fixes)}
        cost = max(sum(record.seconds for record in records), _LEAST_SECONDS)
        if "pass" not in outcomes:
            cost *= _BEHIND_A_KNOWN_BUG
        is_unmapped = not lines and outcomes != {"skip"}
        units.append(_Unit([record.test for record in records], traits, cost, is_unmapped))
    return units


def _traits(lines: Lines, regions: Sequence[ChangedRegion]) -> set[tuple[float, object]]:
    traits: set[tuple[float, object]] = set()
    for region in regions:
        ran = lines.get(region.path, 0)
        traits.add((_FILE, (region.path, ran)))
        if ran & mask(region.lines):
            traits.add((_EDIT, region))
            traits.add((_FUNCTION, (region.path, ran & mask(region.function or region.lines))))
    return traits


def _best_first(units: Sequence[_Unit]) -> list[_Unit]:
    """Order by new coverage per second."""
    columns = list(dict.fromkeys(trait for unit in units for trait in unit.traits))
    has = np.array([[trait in unit.traits for trait in columns] for unit in units], float)
    worth = np.array([weight for weight, _ in columns])
    costs = np.array([unit.cost for unit in units])
    order: list[int] = []
    for _ in units:
        gains = has @ worth / costs
        gains[order] = -1
        order.append(int(gains.argmax()))
        worth = np.where(has[order[-1]], worth * _FADING, worth)
    return [units[index] for index in order]
