"""Lazy initialisation draws what eager initialisation would, and no two shards are equal."""

import numpy as np

from ampcheck import thresholds
from ampcheck.checks.evidence import Evidence, Results, given
from ampcheck.checks.needs import BASELINE, Stage, declare, feature, tensors


@declare("initialisation", Stage.INPUTS, feature("lazy"), tensors("drawn"), BASELINE)
def check(evidence: Evidence) -> Results:
    found: dict[str, list[tuple[int, str, str]]] = {"spread": [], "repeated": []}
    owners: dict[bytes, str] = {}
    for name, series in evidence.trace.role("drawn").items():
        if not series.steps:
            continue
        drawn, eager = series.values[0], given(evidence.baseline).role("weight")[name].values[0]
        if not np.ptp(eager):
            if not np.allclose(drawn, eager, rtol=thresholds.INIT_CONSTANT_RTOL):
                found["spread"].append((0, name, f"it is not the constant {eager.flat[0]:g}"))
            continue
        ratio, most = drawn.std() / eager.std(), thresholds.INIT_SPREAD_RATIO
        if drawn.size >= thresholds.LEAST_SAMPLE and not 1 / most < ratio < most:
            message = f"its spread is {drawn.std():.3g}, and {eager.std():.3g} when drawn eagerly"
            found["spread"].append((0, name, message))
        split = series.layouts[0].over("mp")
        shards = (
            [drawn]
            if split == "R"
            else np.array_split(drawn, given(evidence.case).tp, int(split[1:]))
        )
        for shard in shards:
            if owner := owners.get(start := shard.ravel()[:8].tobytes()):
                found["repeated"].append(
                    (0, name, f"a shard repeats the numbers of a shard of {owner}")
                )
            owners[start] = name
    for kind, entries in found.items():
        yield from evidence.first_of(f"initialisation/{kind}", entries)
