"""Each sharding stage, and recompute, lowers the bytes that a rank holds."""

from ampcheck import thresholds
from ampcheck.checks.evidence import Evidence, Results, given
from ampcheck.checks.needs import Need, Scope, declare, feature, probe
from ampcheck.record.probes import MemoryBytes
from ampcheck.record.trace import Trace

_BYTES = {"fp64": 8, "fp32": 4, "fp16": 2, "bf16": 2}
_SHARDED_BY_STAGE = {
    1: ("the optimizer's state", ("master", "moment1", "moment2"), "before"),
    2: ("the gradients", ("raw",), "after"),
    3: ("the weights", ("weight",), "before"),
}


def _measured(twin: str) -> Need:
    def is_met(evidence: Evidence) -> bool:
        return twin in evidence.twins and all(
            rank.probes.memory for rank in evidence.twins[twin].ranks
        )

    return Need(f"memory probe in the {twin} twin", is_met)


@declare("sharded memory", feature("memory"), probe("memory"), _measured("stage"))
def check_sharding(evidence: Evidence) -> Results:
    case, twin = given(evidence.case), evidence.twins["stage"]
    what, roles, moment = _SHARDED_BY_STAGE[case.zero]
    for rank, (ours, theirs) in enumerate(zip(_bytes(evidence.trace), _bytes(twin), strict=True)):
        saved = getattr(theirs, moment) - getattr(ours, moment)
        redundant = _size(twin, roles, rank) * (1 - 1 / case.dp)
        if saved < thresholds.LEAST_SHARDING_SAVING * redundant or saved <= 0:
            message = (
                f"stage {case.zero} saves {saved} bytes over stage {case.zero - 1}, and sharding "
                f"{what} should free {redundant:.0f}"
            )
            facts = {"saved": saved, "needless": redundant}
            yield evidence.finding("memory/sharding", message, ranks=[rank], facts={**facts})
            return


@declare(
    "recomputed memory",
    Scope("cases with memory and recompute", lambda e: e.has("memory") and e.has("recompute")),
    probe("memory"),
    _measured("recompute"),
)
def check_recompute(evidence: Evidence) -> Results:
    """Leave out what outlasts the passes of both runs, such as gradients that were released.

    What only recompute keeps is a leak, and counts.
    """
    ours = theirs = 0
    for own, twin in zip(_bytes(evidence.trace), _bytes(evidence.twins["recompute"]), strict=True):
        lasting = max(min(own.after - own.before, twin.after - twin.before), 0)
        ours = max(ours, own.peak - own.before - lasting)
        theirs = max(theirs, twin.peak - twin.before - lasting)
    if ours >= thresholds.MOST_RECOMPUTE_PEAK * theirs:
        message = f"a step needs {ours} bytes more at its peak, and {theirs} without recompute"
        yield evidence.finding("memory/recompute", message, facts={"bytes": ours, "twin": theirs})


def _bytes(trace: Trace) -> list[MemoryBytes]:
    return [given(rank.probes.memory) for rank in trace.ranks]


def _size(trace: Trace, roles: tuple[str, ...], rank: int) -> int:
    """Return the bytes of this rank's parts of the tensors in these roles."""
    total = 0
    for series in (series for role in roles for series in trace.role(role).values()):
        if series.steps and rank in (layout := series.layouts[-1]).ranks:
            count = _BYTES[layout.dtype]
            for extent in layout.region(series.values.shape[1:], rank):
                count *= len(extent)
            total += count
    return total
