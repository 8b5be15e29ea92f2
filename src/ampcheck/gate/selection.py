"""Which tests reach a change, and the order in which they are likeliest to show a fault."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ampcheck.gate.reach import Spot
from ampcheck.gate.records import Record
from ampcheck.launch.lines import Lines

# What a test gains by being the first to run an edit, a path through its function or its file,
# or to have a word of its name. Each is worth `_FADING` times as much to the next test.
_EDIT, _FUNCTION, _FILE, _WORD = 16.0, 8.0, 2.0, 1.0
_FADING = 0.3
_LEAST_SECONDS = 1.0
_BEHIND_A_KNOWN_BUG = 0.25


@dataclass(frozen=True)
class Selection:
    tests: list[str]
    """Best first."""
    why_all: str = ""


def select(
    spots: Sequence[Spot], known: Mapping[str, Record], imported: Lines, why_all: str = ""
) -> Selection:
    """`known` has the record of every test on the Paddle whose lines the spots name."""
    for spot in spots:
        if spot.function is None or imported.get(spot.path, 0) & _mask(spot.lines):
            where = f"{spot.path}:{spot.lines.start}"
            why_all = why_all or f"the change at {where} is a new file or runs on import"
    traits = {test: _traits(test, record.lines, spots) for test, record in known.items()}
    reaching = [test for test in known if any(weight == _EDIT for weight, _ in traits[test])]
    rest = [test for test in known if test not in reaching and why_all]
    order = [*_best_first(reaching, traits, known), *_best_first(rest, traits, known)]
    return Selection(order, why_all)


def _traits(test: str, lines: Lines, spots: Sequence[Spot]) -> set[tuple[float, object]]:
    traits: set[tuple[float, object]] = set()
    for spot in spots:
        ran = lines.get(spot.path, 0)
        traits.add((_FILE, (spot.path, ran)))
        if ran & _mask(spot.lines):
            traits.add((_EDIT, spot))
            traits.add((_FUNCTION, (spot.path, ran & _mask(spot.function or spot.lines))))
    words = re.findall(r"[^\W_]+", test.rpartition("[")[2].rpartition("::")[2])
    return traits | {(_WORD, word) for word in words}


def _best_first(
    tests: Sequence[str],
    traits: Mapping[str, set[tuple[float, object]]],
    known: Mapping[str, Record],
) -> list[str]:
    """Each next test has the most that is still untried, for its time."""
    columns = list(dict.fromkeys(t for test in tests for t in sorted(traits[test], key=repr)))
    has = np.array([[trait in traits[test] for trait in columns] for test in tests], float)
    worth = np.array([weight for weight, _ in columns])
    thrift = np.array([_thrift(known[test]) for test in tests])
    order: list[int] = []
    for _ in tests:
        gains = has @ worth * thrift
        gains[order] = -1
        order.append(int(gains.argmax()))
        worth = np.where(has[order[-1]], worth * _FADING, worth)
    return [tests[index] for index in order]


def _thrift(record: Record) -> float:
    is_clear = all(verdict.verdict == "pass" for verdict in record.verdicts)
    return (1.0 if is_clear else _BEHIND_A_KNOWN_BUG) / max(record.seconds, _LEAST_SECONDS)


def _mask(lines: range) -> int:
    return (1 << len(lines)) - 1 << lines.start
