"""Reports how near each layer came to the ends of fp16's range. It finds no fault."""

import math

from ampcheck.checks.verdict import Peak, Verdict
from ampcheck.record.halves import LARGEST_FP16
from ampcheck.record.trace import Trace

_SMALLEST_NORMAL = 2.0**-14
_KEPT = 3
_NEAR_OVERFLOW_ROOM = 8.0
"""A layer's peak is shown if fp16 has less room than this factor above it."""
HELP = "show the layers that came nearest to an fp16 overflow, however far"


def add_peaks(trace: Trace, verdict: Verdict) -> None:
    """Keep the highest peaks over all steps and ranks, and add a note on those near a limit."""
    highest: dict[str, Peak] = {}
    seen = [Peak(layer, *peak) for rank in trace.ranks for layer, peak in rank.probes.peaks.items()]
    for peak in sorted(seen, key=lambda peak: (-peak.value, peak.step)):
        highest.setdefault(peak.layer, peak)
    peaks = list(highest.values())
    verdict.peaks = peaks[:_KEPT]
    # An infinity is reported by a finding, or belongs to a mask.
    near = LARGEST_FP16 / _NEAR_OVERFLOW_ROOM
    if high := [peak for peak in peaks if near < peak.value <= LARGEST_FP16]:
        verdict.notes.append(_describe(high[:_KEPT]))
    if low := [peak for peak in reversed(peaks) if peak.value < _SMALLEST_NORMAL]:
        sizes = "; ".join(f"{name_of(peak)} stays under {peak.value:.3g}" for peak in low[:_KEPT])
        verdict.notes.append(f"fp16 loses digits below {_SMALLEST_NORMAL:.2g}, and {sizes}.")


def show(verdict: Verdict) -> None:
    """Add the note on the highest peaks, in place of one on only those near the limit."""
    others = [note for note in verdict.notes if not note.startswith("fp16 headroom")]
    verdict.notes = [*others, _describe(verdict.peaks)]


def _describe(peaks: list[Peak]) -> str:
    if not peaks:
        return "fp16 headroom: no layer was seen to compute in fp16."
    rooms = (
        f"{name_of(peak)} overflows at step {peak.step}"
        if math.isinf(peak.value)
        else f"{name_of(peak)} reaches {peak.value:.3g} at step {peak.step}, with {room(peak)}"
        for peak in peaks
    )
    return f"fp16 headroom over all steps: {'; '.join(rooms)}."


def room(peak: Peak) -> str:
    factor = LARGEST_FP16 / peak.value
    return f"room for {factor:,.0f}x" if factor >= 100 else f"room for {factor:.3g}x"


def name_of(peak: Peak) -> str:
    return f"layer {peak.layer}" if peak.layer else "the network's own code"
