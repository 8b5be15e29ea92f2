"""Divides the tests among shards, and orders them for xdist."""

from collections import defaultdict

import pytest

from ampcheck.cases.case import Case
from ampcheck.cases.matrix import cost

_COST_OF_PLAIN_TEST = 0.5
_COST_OF_AMP_TEST_WITHOUT_CASE = 5.0


def case_of(item: pytest.Item) -> Case | None:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get("amp_case") if callspec else None


def keep_shard(config: pytest.Config, items: list[pytest.Item], index: int, count: int) -> None:
    """Keep shard `index`. Each group, the most costly first, goes to the cheapest shard so far."""
    costs: dict[str, float] = defaultdict(float)
    for item in items:
        costs[_group(item)] += _cost(item) or _COST_OF_PLAIN_TEST
    totals, kept = [0.0] * count, set()
    for group in sorted(costs, key=lambda group: (-costs[group], group)):
        cheapest = totals.index(min(totals))
        totals[cheapest] += costs[group]
        if cheapest == index - 1:
            kept.add(group)
    config.hook.pytest_deselected(items=[item for item in items if _group(item) not in kept])
    items[:] = [item for item in items if _group(item) in kept]


def put_big_cases_first(items: list[pytest.Item]) -> None:
    """Sort by cost, since a big case that starts last leaves the other workers idle."""
    items.sort(key=_cost, reverse=True)


def _cost(item: pytest.Item) -> float:
    if case := case_of(item):
        return cost(case)
    return _COST_OF_AMP_TEST_WITHOUT_CASE if item.get_closest_marker("amp") else 0.0


def _group(item: pytest.Item) -> str:
    """Return the group that is kept in one shard: an amp test alone, or any other test's file."""
    is_alone = _cost(item) and not item.get_closest_marker("amp_together")
    return item.nodeid if is_alone else item.nodeid.partition("::")[0]
