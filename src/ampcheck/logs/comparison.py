"""The suite's loss verdict on two curves, aligned by step."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ampcheck.checks.loss import first_outside, loss_band
from ampcheck.errors import UsageError
from ampcheck.logs.curve import Curve
from ampcheck.verdict import Finding

FEWEST_STEPS = 3
LEAST_COVERAGE = 0.5
OUTLINE_POINTS = 1000
_BLOCK_POINTS = 1 << 14
_OVERLAP_HINT = "Use --shift if they count steps differently, or --from to judge a resumed run."


@dataclass(frozen=True)
class Point:
    step: int
    baseline: float
    candidate: float
    bound: float
    usage: float
    """The gap as a share of the bound: above 1 is outside."""


@dataclass
class Comparison:
    steps_compared: int = 0
    steps_outside: int = 0
    first_step: int | None = None
    last_step: int | None = None
    first_outside: Point | None = None
    worst: Point | None = None
    findings: list[Finding] = field(default_factory=list)
    """Empty if the candidate passes."""
    outline: list[Point] = field(default_factory=list)
    """The compared points for a plot: of a long curve, the worst of each stretch."""


def compare(baseline: Curve, candidate: Curve, rtol: float, atol: float) -> Comparison:
    """Raises UsageError where the curves show no failure and are too poor to show a pass."""
    if broken := _first_not_finite(baseline):
        raise UsageError(
            f"the baseline's loss is {broken[1]} at step {broken[0]}, so it cannot be a "
            "reference. Use a healthy run as the baseline."
        )
    result = _measure(baseline, candidate, rtol, atol)
    if broken := _first_not_finite(candidate):
        message = f"the candidate's loss is {broken[1]}"
        result.findings.append(Finding("loss", "not-finite", message, broken[0]))
    elif not result.steps_compared:
        raise UsageError(f"no steps in common: {_extents(baseline, candidate)}. {_OVERLAP_HINT}")
    if (point := result.first_outside) and math.isfinite(point.candidate):
        gap = abs(point.candidate - point.baseline)
        message = (
            f"the loss is {point.candidate:.7g}, the baseline's {point.baseline:.7g}: "
            f"{gap:.3g} apart, where the bound is {point.bound:.3g}"
        )
        result.findings.append(Finding("loss", "mismatch", message, point.step))
    intervals = _interval(baseline), _interval(candidate)
    baseline_end, candidate_end = baseline[-1][0], candidate[-1][0]
    if candidate_end + intervals[1] <= baseline_end:
        message = f"the candidate stopped early; the baseline goes on to step {baseline_end}"
        result.findings.append(Finding("loss", "incomplete", message, candidate_end))
    elif not broken:
        _require_overlap(result.steps_compared, baseline, candidate, math.lcm(*intervals))
    if not result.findings and baseline_end + intervals[0] <= candidate_end:
        raise UsageError(
            f"the baseline stopped early: {_extents(baseline, candidate)}. The "
            f"{result.steps_compared} steps compared are within tolerance; to judge those alone, "
            f"add --until {baseline_end}."
        )
    result.findings.sort(key=lambda finding: finding.step or 0)
    return result


def _measure(baseline: Curve, candidate: Curve, rtol: float, atol: float) -> Comparison:
    result = Comparison()
    stretch = math.ceil(min(len(baseline), len(candidate)) / OUTLINE_POINTS)
    pairs = _aligned(baseline, candidate)
    while block := list(itertools.islice(pairs, _BLOCK_POINTS)):
        steps, expected, losses = zip(*block, strict=True)
        with np.errstate(all="ignore"):
            band = loss_band(expected, rtol, atol)
            gaps = np.abs(np.subtract(losses, expected))
            usage = np.nan_to_num(np.where(gaps == 0, 0, gaps / band), nan=np.inf, posinf=np.inf)
            outside = first_outside(losses, expected, band)
        indices = [
            start + int(usage[start : start + stretch].argmax())
            for start in range(0, len(block), stretch)
        ]
        if outside is not None and result.first_outside is None:
            result.first_outside = Point(
                *block[outside], band[outside].item(), usage[outside].item()
            )
        result.outline += [Point(*block[i], band[i].item(), usage[i].item()) for i in indices]
        result.steps_outside += int(np.count_nonzero(~(gaps <= band)))
        result.steps_compared += len(block)
        result.first_step = steps[0] if result.first_step is None else result.first_step
        result.last_step = steps[-1]
    result.worst = max(result.outline, key=lambda point: point.usage, default=None)
    return result


def _aligned(baseline: Curve, candidate: Curve) -> Iterator[tuple[int, float, float]]:
    theirs = iter(baseline)
    point = next(theirs, None)
    for step, loss in candidate:
        while point is not None and point[0] < step:
            point = next(theirs, None)
        if point is not None and point[0] == step:
            yield step, point[1], loss


def _require_overlap(compared: int, baseline: Curve, candidate: Curve, interval: int) -> None:
    """Logs may differ in how often they log, but must share most steps that they could share."""
    first, last = (min(baseline[end][0], candidate[end][0]) for end in (0, -1))
    longest = max(len(baseline), len(candidate))
    possible = min((last - first) // interval + 1, longest)
    fewest = max(2, min(FEWEST_STEPS, longest))
    if compared < (needed := max(fewest, math.ceil(LEAST_COVERAGE * possible))):
        raise UsageError(
            f"too little overlap: {compared} step{'s' * (compared != 1)} compared, and a verdict "
            f"needs {needed}; {_extents(baseline, candidate)}. {_OVERLAP_HINT}"
        )


def _interval(curve: Curve) -> int:
    """The median distance between logged steps."""
    gaps = Counter(after[0] - before[0] for before, after in itertools.pairwise(curve))
    seen = 0
    for gap in sorted(gaps):
        seen += gaps[gap]
        if 2 * seen >= gaps.total():
            return gap
    return 1


def _first_not_finite(curve: Curve) -> tuple[int, float] | None:
    return next((point for point in curve if not math.isfinite(point[1])), None)


def _extents(baseline: Curve, candidate: Curve) -> str:
    return " and ".join(
        f"the {name} has {len(curve)} from step {curve[0][0]} to {curve[-1][0]}"
        for name, curve in (("baseline", baseline), ("candidate", candidate))
    )
