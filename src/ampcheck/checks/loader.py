"""Each data-parallel rank reads its own part of the data, and together they read all of it."""

from ampcheck.checks.evidence import Evidence, Results, given
from ampcheck.checks.needs import Stage, declare, feature, probe


@declare("loader", Stage.INPUTS, feature("loader"), probe("loader"))
def check(evidence: Evidence) -> Results:
    case, by_rank = given(evidence.case), [given(r.probes.loader) for r in evidence.trace.ranks]
    parts: dict[int, list[int]] = {}
    for rank, rows in enumerate(by_rank):
        if parts.setdefault(rank // case.tp % case.dp, rows.read) != rows.read:
            message = "this rank read other rows than its tensor and pipeline peers"
            yield evidence.finding("loader/peers-differ", message, ranks=[rank])
            return
    if sorted(row for part in parts.values() for row in part) != list(range(by_rank[0].rows)):
        message = f"the data-parallel ranks did not read each of {by_rank[0].rows} rows once"
        yield evidence.finding("loader/not-a-partition", message)
