"""Which tests a shard gets, and the order in which xdist hands them out."""

import re
from collections.abc import Mapping
from typing import TypeVar

import pytest

from ampcheck.cases.case import Case
from ampcheck.cases.matrix import cost
from ampcheck.errors import UsageError

_COST_OF_ANOTHER_TEST = 0.5
_COST_OF_ANOTHER_AMP_TEST = 5.0
Key = TypeVar("Key")


def case_of(item: pytest.Item) -> Case | None:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get("amp_case") if callspec else None


def keep_shard(config: pytest.Config, items: list[pytest.Item], index: int, count: int) -> None:
    costs: dict[str, float] = {}
    for item in items:
        costs[_unit(item)] = costs.get(_unit(item), 0) + (_cost(item) or _COST_OF_ANOTHER_TEST)
    mine = set(split_evenly(costs, count)[index - 1])
    config.hook.pytest_deselected(items=[item for item in items if _unit(item) not in mine])
    items[:] = [item for item in items if _unit(item) in mine]


def put_big_cases_first(items: list[pytest.Item]) -> None:
    """A big case that starts last leaves the other workers idle."""
    items.sort(key=_cost, reverse=True)


def parse_shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text.strip())
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise UsageError(f"--amp-shard={text} must be I/N with I from 1 to N, such as 2/4.")
    return int(parts[1]), int(parts[2])


def split_evenly(costs: Mapping[Key, float], count: int) -> list[list[Key]]:
    """Give each key, the dearest first, to the part that has the least so far."""
    parts: list[list[Key]] = [[] for _ in range(count)]
    totals = [0.0] * count
    for key in sorted(costs, key=lambda key: (-costs[key], str(key))):
        lightest = totals.index(min(totals))
        parts[lightest].append(key)
        totals[lightest] += costs[key]
    return parts


def _cost(item: pytest.Item) -> float:
    if case := case_of(item):
        return cost(case)
    return _COST_OF_ANOTHER_AMP_TEST if item.get_closest_marker("amp") else 0.0


def _unit(item: pytest.Item) -> str:
    """Other tests stay with their file, whose fixtures may be dear."""
    is_alone = _cost(item) and not item.get_closest_marker("amp_together")
    return item.nodeid if is_alone else item.nodeid.partition("::")[0]
