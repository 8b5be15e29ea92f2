"""Paddle keeps its word in the small experiments of train/contracts."""

import json
import math
from collections.abc import Iterator
from typing import Any

from ampcheck.cases.contracts import NO_ERROR
from ampcheck.checks import fingerprints
from ampcheck.checks.evidence import Evidence, Results, others
from ampcheck.checks.needs import declare, feature, probe
from ampcheck.record.trace import Trace

RELATIVE, ABSOLUTE = 1e-5, 2e-5
"""The experiments take a few fp32 steps, with numbers near 1. fp32 holds 1 - 0.999 to 1e-5."""
_SHORT = 8
"""So few values are their own fingerprint."""


@declare("contracts", feature("contracts"), probe("contracts"), absent="contracts/not-run")
def check(evidence: Evidence) -> Results:
    """One finding for each experiment. Its fact "broken" lists each claim with what it got."""
    broken: dict[str, list[tuple[int, str, Any, Any]]] = {}
    for rank, experiment, claim, actual, wanted in _rows(evidence.trace):
        if not agree(actual, wanted):
            broken.setdefault(experiment, []).append((rank, claim, actual, wanted))
    for experiment, rows in broken.items():
        _, claim, actual, wanted = rows[0]
        count = len({row[1] for row in rows})
        seen = dict.fromkeys((row[1], _fingerprint(row[2])) for row in rows)
        yield evidence.finding(
            f"contracts/{experiment}",
            f'"{claim}" does not hold: got {_shown(actual)}, not {_shown(wanted)}{others(count)}',
            ranks=sorted({row[0] for row in rows}),
            facts={"claim": claim, "count": count, "broken": json.dumps(list(seen))},
        )


def results(trace: Trace) -> dict[str, str]:
    """For `Verdict.results`: each claim as "EXPERIMENT|CLAIM", with its first wrong result."""
    found: dict[str, str] = {}
    for _, experiment, claim, actual, wanted in _rows(trace):
        name = f"{experiment}|{claim}"
        if found.setdefault(name, "right") == "right" and not agree(actual, wanted):
            found[name] = f"{'crashes' if wanted == NO_ERROR else 'wrong'}: {_fingerprint(actual)}"
    return found


def _rows(trace: Trace) -> Iterator[tuple[int, str, str, Any, Any]]:
    for number, rank in enumerate(trace.ranks):
        for experiment, claim, actual, wanted in rank.probes.get("contracts", ()):
            yield number, experiment, claim, actual, wanted


def _fingerprint(actual: Any) -> str:
    if isinstance(actual, str):
        return fingerprints.of_error(actual)
    leaves = list(_leaves(actual))
    if len(leaves) <= _SHORT and not any(isinstance(leaf, float) for leaf in leaves):
        return str(actual)
    numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
    words = [str(leaf) for leaf in leaves if not isinstance(leaf, int | float)]
    return ", ".join([*words, fingerprints.of_values(numbers)])


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def agree(actual: Any, wanted: Any) -> bool:
    if isinstance(actual, list) and isinstance(wanted, list):
        return len(actual) == len(wanted) and all(map(agree, actual, wanted))
    if isinstance(actual, int | float) and isinstance(wanted, int | float):
        return math.isclose(actual, wanted, rel_tol=RELATIVE, abs_tol=ABSOLUTE)
    return bool(actual == wanted)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value[:16]))}{', ...' * (len(value) > 16)}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
