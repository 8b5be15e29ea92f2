"""Paddle keeps its word in the small experiments of train/contracts."""

import math
from typing import Any

from ampcheck.checks.evidence import Evidence, Results, others
from ampcheck.checks.needs import declare, feature, probe

RELATIVE, ABSOLUTE = 1e-5, 2e-5
"""The experiments take a few fp32 steps, with numbers near 1. fp32 holds 1 - 0.999 to 1e-5."""


@declare("contracts", feature("contracts"), probe("contracts"), absent="contracts/not-run")
def check(evidence: Evidence) -> Results:
    by_rank = [rank.probes["contracts"] for rank in evidence.trace.ranks]
    broken: dict[str, dict[str, tuple[str, list[int]]]] = {}
    for rank, rows in enumerate(by_rank):
        for experiment, claim, actual, wanted in rows:
            if not agree(actual, wanted):
                detail = f"got {_shown(actual)}, not {_shown(wanted)}"
                broken.setdefault(experiment, {}).setdefault(claim, (detail, []))[1].append(rank)
    for experiment, claims in broken.items():
        claim, (detail, ranks) = next(iter(claims.items()))
        message = f'"{claim}" does not hold: {detail}{others(len(claims))}'
        yield evidence.finding(
            f"contracts/{experiment}",
            message,
            ranks=sorted(set(ranks)),
            facts={"claim": claim, "count": len(claims)},
        )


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
