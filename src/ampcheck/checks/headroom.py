"""Names the ops whose fp16 results come nearest to overflow and to underflow. It finds no fault."""

from ampcheck.checks.evidence import Evidence, Results, Unchecked, given
from ampcheck.checks.needs import CASES, REPLAY, Scope, declare

_LARGEST, _SMALLEST_NORMAL = 65504.0, 2.0**-14
_SHOWN = 3


@declare("fp16 headroom", CASES, Scope("fp16", lambda e: e.run.dtype == "fp16"), REPLAY)
def check(evidence: Evidence) -> Results:
    peaks: dict[str, list[float]] = {}
    for rank in evidence.twins.get("fp32 replay", given(evidence.replay)).ranks:
        for layer, op, peak in rank.probes.headroom:
            peaks.setdefault(f"{op} in {layer or 'the model or its loss'}", []).append(peak)
    if not peaks:
        yield Unchecked("fp16 headroom", "Paddle's tensor checker reported no fp16 result")
        return
    # Only forward ops are listed, since a lower loss scale removes backward overflows.
    forward = ((max(seen), op) for op, seen in peaks.items() if "_grad in " not in op)
    highest = sorted(forward, key=lambda entry: -entry[0])
    lowest = sorted((min(filter(None, seen)), op) for op, seen in peaks.items() if any(seen))
    above = (
        f"{op} (overflows)"
        if peak > _LARGEST
        else f"{op} ({peak:.3g}, room for {_LARGEST / peak:.3g}x)"
        for peak, op in highest[:_SHOWN]
        if peak
    )
    below = (
        f"{op} ({peak:.3g}, {peak / _SMALLEST_NORMAL:.3g}x the smallest normal number)"
        for peak, op in lowest[:_SHOWN]
    )
    yield f"fp16 headroom, nearest to overflow: {'; '.join(above)}."
    yield f"fp16 headroom, nearest to underflow: {'; '.join(below)}."
