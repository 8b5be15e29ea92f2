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
        raise UsageError(f"no steps in common: {_advice(baseline, candidate)}")
    elif len(shared := _distinct(baseline, candidate)) == 1 and (mark := shared.pop()) <= 0:
        raise UsageError(
            f"the baseline's loss is {mark:g} at every step compared, which is what pipeline "
            "stages before the last print. Give the last stage's log, or the launch's folder."
        )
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
        _require_overlap(result.steps_compared, baseline, candidate, max(intervals))
    if not result.findings and baseline_end + intervals[0] <= candidate_end:
        raise UsageError(
            f"the baseline stopped early: {_extents(baseline, candidate)}. The "
            f"{result.steps_compared} steps compared are within tolerance; to judge those alone, "
            f"add --until {baseline_end}."
        )
    if not result.findings:
        _require_calm_end(result, baseline, candidate)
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
    """Logs may differ in how often they log, but must share half the steps of the sparser one."""
    first, last = (min(baseline[end][0], candidate[end][0]) for end in (0, -1))
    longest = max(len(baseline), len(candidate))
    possible = min((last - first) // interval + 1, longest)
    fewest = max(2, min(FEWEST_STEPS, longest))
    if compared < (needed := max(fewest, math.ceil(LEAST_COVERAGE * possible))):
        raise UsageError(
            f"too little overlap: {compared} step{'s' * (compared != 1)} compared, and a verdict "
            f"needs {needed}; {_advice(baseline, candidate)}"
        )


def _require_calm_end(result: Comparison, baseline: Curve, candidate: Curve) -> None:
    """A jump after the last shared step has no later step to clear it."""
    since, last = result.outline[-FEWEST_STEPS:][0].step, result.last_step or 0

    def recent() -> Iterator[float]:
        yield from (loss for step, loss in baseline if since <= step)
        yield from (loss for step, loss in candidate if since <= step <= last)

    if candidate[-1][0] == last:
        return
    low, high = min(recent()), max(recent())
    margin = high - low + result.outline[-1].bound
    for step, loss in candidate:
        if step > last and not low - margin <= loss <= high + margin:
            raise UsageError(
                f"the candidate's loss jumps to {loss:.7g} at step {step}, after the last step "
                f"that the logs share. Log that step in the baseline too, or add --until {last}."
            )


def _distinct(baseline: Curve, candidate: Curve) -> set[float]:
    """The baseline's first two different losses at shared steps."""
    runs = itertools.groupby(loss for _, loss, _ in _aligned(baseline, candidate))
    return {loss for loss, _ in itertools.islice(runs, 2)}


def _advice(baseline: Curve, candidate: Curve) -> str:
    curves = baseline, candidate
    intervals = [_interval(curve) for curve in curves]
    starts = [curve[0][0] for curve in curves]
    if max(starts) - min(starts) > max(*intervals, (baseline[-1][0] - starts[0]) / 4):
        fix = f"Use --from {max(starts)} for a resumed run, or --shift if it counts differently"
    elif any(2 * _gaps(c)[gap] < len(c) - 1 for c, gap in zip(curves, intervals, strict=True)):
        fix = (
            "They were sampled at different steps, as the downloads of W&B's and TensorBoard's "
            "charts are. Export every step: in W&B, with run.scan_history()"
        )
    elif intervals[0] != intervals[1]:
        fix = "They log every {} and every {} steps. Log both at one interval".format(*intervals)
    elif starts[0] != starts[1]:
        fix = f"If they count steps differently, add --shift {starts[0] - starts[1]}"
    else:
        fix = "Log more steps in both"
    return f"{_extents(baseline, candidate)}. {fix}."


def _gaps(curve: Curve) -> Counter[int]:
    return Counter(after[0] - before[0] for before, after in itertools.pairwise(curve))


def _interval(curve: Curve) -> int:
    """The median distance between logged steps."""
    gaps, seen = _gaps(curve), 0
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
