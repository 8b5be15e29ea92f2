"""Each data-parallel rank reads its own part of the data, and together they read all of it."""

from ampcheck.checks.evidence import Evidence, Results, given
from ampcheck.checks.needs import Stage, declare, feature, probe


@declare("loader", Stage.INPUTS, feature("loader"), probe("loader"))
def check(evidence: Evidence) -> Results:
    case = given(evidence.case)
    probes = [given(rank.probes.loader) for rank in evidence.trace.ranks]
    readings = {"in order": ([probe.read for probe in probes], probes[0].rows)}
    for epoch in range(len(probes[0].shuffled)):
        by_rank = [probe.shuffled[epoch] for probe in probes]
        readings[f"shuffled, epoch {epoch}"] = by_rank, probes[0].shuffled_rows
    for label, (by_rank, count) in readings.items():
        parts: dict[int, list[int]] = {}
        for rank, rows in enumerate(by_rank):
            if parts.setdefault(rank // case.tp % case.dp, rows) != rows:
                message = f"this rank read other rows than its tensor and pipeline peers ({label})"
                yield evidence.finding("loader/peers-differ", message, ranks=[rank])
                return
        if sorted(row for rows in parts.values() for row in rows) != list(range(count)):
            message = f"the data-parallel ranks did not read each of {count} rows once ({label})"
            yield evidence.finding("loader/not-a-partition", message)
            return
    first, second = probes[0].shuffled
    if first == second or first == sorted(first):
        yield evidence.finding(
            "loader/not-shuffled", "shuffling did not give each epoch a new order"
        )
