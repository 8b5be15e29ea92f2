"""Compares two loss curves step by step, and plots the comparison."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ampcheck.checks.verdict import Finding
from ampcheck.errors import UsageError
from ampcheck.files import atomic_file
from ampcheck.logs.curve import Curve
from ampcheck.text import plural

MIN_STEPS = 3
OUTLINE_POINTS = 1000
PLOT_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


@dataclass(frozen=True)
class ComparedStep:
    step: int
    baseline: float
    candidate: float
    bound: float
    usage: float  # the gap as a share of the bound: above 1 is outside


@dataclass
class Comparison:
    steps_compared: int = 0
    steps_outside: int = 0
    first_step: int | None = None
    last_step: int | None = None
    first_outside: ComparedStep | None = None
    worst: ComparedStep | None = None
    findings: list[Finding] = field(default_factory=list)  # empty if the candidate passes
    outline: list[ComparedStep] = field(default_factory=list)
    """The worst step of each interval that a plot shows."""


def compare(baseline: Curve, candidate: Curve, rtol: float, atol: float) -> Comparison:
    """Compare the curves. Raise UsageError if nothing fails but a pass cannot be shown."""
    if broken := baseline.first_not_finite():
        raise UsageError(
            f"the baseline's loss is {broken[1]} at step {broken[0]}, so it cannot be a "
            "reference. Use a healthy run as the baseline."
        )
    result = _measure(baseline, candidate, rtol, atol)
    levels = itertools.groupby(loss for _, loss, _ in _aligned(baseline, candidate))
    if broken := candidate.first_not_finite():
        message = f"the candidate's loss is {broken[1]}"
        result.findings.append(Finding("loss", "not-finite", message, broken[0]))
    elif not result.steps_compared:
        raise UsageError(f"no steps in common: {_advice(baseline, candidate)}")
    elif (mark := next(levels)[0]) <= 0 and not next(levels, None):
        raise UsageError(
            f"the baseline's loss is {mark:g} at every step compared, which is what pipeline "
            "stages before the last print. Give the last stage's log, or the launch's folder."
        )
    if (point := result.first_outside) and math.isfinite(point.candidate):
        message = f"the loss is {point.candidate:.7g}, the baseline's {point.baseline:.7g}: "
        message += f"{abs(point.candidate - point.baseline):.3g} apart, "
        message += f"where the bound is {point.bound:.3g}"
        result.findings.append(Finding("loss", "mismatch", message, point.step))
    if candidate[-1][0] + _interval(candidate)[0] <= baseline[-1][0]:
        message = f"the candidate stopped early; the baseline goes on to step {baseline[-1][0]}"
        result.findings.append(Finding("loss", "incomplete", message, candidate[-1][0]))
    if not result.findings:
        _require_evidence(result, baseline, candidate)
    result.findings.sort(key=lambda finding: finding.step or 0)
    return result


def _measure(baseline: Curve, candidate: Curve, rtol: float, atol: float) -> Comparison:
    result = Comparison()
    stretch = math.ceil(min(len(baseline), len(candidate)) / OUTLINE_POINTS)
    for index, (step, expected, loss) in enumerate(_aligned(baseline, candidate)):
        gap, bound = abs(loss - expected), atol + rtol * abs(expected)
        usage = gap and (gap / bound if bound and gap < math.inf else math.inf)
        point = ComparedStep(step, expected, loss, bound, usage)
        if not gap <= bound:
            result.steps_outside += 1
            result.first_outside = result.first_outside or point
        if index % stretch == 0:
            result.outline.append(point)
        elif usage > result.outline[-1].usage:
            result.outline[-1] = point
        result.first_step = result.first_step if index else step
        result.steps_compared, result.last_step = index + 1, step
    result.worst = max(result.outline, key=lambda point: point.usage, default=None)
    return result


def _aligned(baseline: Curve, candidate: Curve) -> Iterator[tuple[int, float, float]]:
    baseline_points = iter(baseline)
    point = next(baseline_points, None)
    for step, loss in candidate:
        while point is not None and point[0] < step:
            point = next(baseline_points, None)
        if point is not None and point[0] == step:
            yield step, point[1], loss


def _require_evidence(result: Comparison, baseline: Curve, candidate: Curve) -> None:
    """Raise UsageError if a failure could be hidden in the steps that were not compared."""
    for name, curve in (("baseline", baseline), ("candidate", candidate)):
        if curve.ambiguities:
            raise UsageError(f"no verdict, since the {name} is ambiguous: {curve.ambiguities[0]}.")
    compared, intervals = result.steps_compared, (_interval(baseline)[0], _interval(candidate)[0])
    first, last = (min(baseline[end][0], candidate[end][0]) for end in (0, -1))
    longest = max(len(baseline), len(candidate))
    possible = min((last - first) // max(intervals) + 1, longest)
    if compared < (needed := max(2, min(MIN_STEPS, longest), math.ceil(possible / 2))):
        raise UsageError(
            f"too little overlap: {plural(compared, 'step')} compared, and a verdict "
            f"needs {needed}; {_advice(baseline, candidate)}"
        )
    if baseline[-1][0] + intervals[0] <= candidate[-1][0]:
        raise UsageError(
            f"the baseline stopped early: {_extents(baseline, candidate)}. The {compared} steps "
            f"compared are within tolerance; to judge those alone, add --until {baseline[-1][0]}."
        )
    # A jump after the last shared step is not compared with anything.
    since, last = result.outline[-MIN_STEPS:][0].step, result.last_step or 0
    recent = [loss for step, loss in baseline if since <= step]
    recent += [loss for step, loss in candidate if since <= step <= last]
    low, high = min(recent), max(recent)
    margin = high - low + result.outline[-1].bound
    for step, loss in candidate:
        if step > last and not low - margin <= loss <= high + margin:
            raise UsageError(
                f"the candidate's loss jumps to {loss:.7g} at step {step}, after the last step "
                f"that the logs share. Log that step in the baseline too, or add --until {last}."
            )


def _advice(baseline: Curve, candidate: Curve) -> str:
    intervals, are_regular = zip(_interval(baseline), _interval(candidate), strict=True)
    shift = baseline[0][0] - candidate[0][0]
    fix = f"If they count steps differently, add --shift {shift}" if shift else "Log more steps"
    if abs(shift) > max(*intervals, (baseline[-1][0] - baseline[0][0]) / 4):
        fix += f". To judge a resumed run, add --from {max(baseline[0][0], candidate[0][0])}"
    elif not all(are_regular):
        fix = (
            "They were sampled at different steps, as the downloads of W&B's and TensorBoard's "
            "charts are. Export every step: in W&B, with run.scan_history()"
        )
    elif intervals[0] != intervals[1]:
        fix = "They log every {} and every {} steps. Log both at one interval".format(*intervals)
    return f"{_extents(baseline, candidate)}. {fix}."


def _interval(curve: Curve) -> tuple[int, bool]:
    """Return the median distance between logged steps, and whether most lie that far apart."""
    gaps = Counter(after[0] - before[0] for before, after in itertools.pairwise(curve))
    in_order = (gap for gap in sorted(gaps) for _ in range(gaps[gap]))
    median = next(itertools.islice(in_order, max(len(curve) - 2, 0) // 2, None), 1)
    return median, 2 * gaps[median] >= gaps.total()


def _extents(baseline: Curve, candidate: Curve) -> str:
    return " and ".join(
        f"the {name} has {len(curve)} from step {curve[0][0]} to {curve[-1][0]}"
        for name, curve in (("baseline", baseline), ("candidate", candidate))
    )


def plot_format(path: Path) -> str:
    if (suffix := path.suffix[1:].lower()) not in PLOT_FORMATS:
        raise UsageError(f"--plot {path} must end in one of .{', .'.join(PLOT_FORMATS)}.")
    return suffix


def write_plot(path: Path, curves: dict[str, Curve], comparison: Comparison, title: str) -> None:
    """Plot the losses and their gap. `curves` has the baseline and then the candidate, by label."""
    from matplotlib.figure import Figure  # slow to load, so only for a plot

    figure = Figure(figsize=(9, 6), layout="constrained")
    losses, gaps = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    for (label, curve), style in zip(curves.items(), ("-", "--"), strict=True):
        count = min(len(curve), OUTLINE_POINTS)
        points = [curve[i * (len(curve) - 1) // max(count - 1, 1)] for i in range(count)]
        values = [_drawable(point[1]) for point in points]
        losses.plot([point[0] for point in points], values, style, label=_as_text(label))
    steps = [point.step for point in comparison.outline]
    bounds = [_drawable(point.bound) for point in comparison.outline]
    differences = [_drawable(point.candidate - point.baseline) for point in comparison.outline]
    gaps.fill_between(steps, [-bound for bound in bounds], bounds, color="0.85", label="tolerance")
    gaps.plot(steps, differences, "C1.-", markersize=3)
    for finding, style in zip(comparison.findings, (":", "-.", "--"), strict=False):
        label = f"{finding.kind} at step {finding.step}"
        losses.axvline(finding.step or 0, color="C3", linestyle=style, label=label)
    losses.set(title=_as_text(title), ylabel="loss")
    gaps.set(xlabel="step", ylabel="candidate - baseline")
    losses.legend()
    gaps.legend()
    with atomic_file(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a file name in another script
        figure.savefig(file, format=plot_format(path))


def _drawable(value: float) -> float:
    return value if abs(value) < 1e100 else math.nan  # the axes overflow near the largest floats


def _as_text(label: str) -> str:
    """Escape a label, since matplotlib reads a formula between dollar signs."""
    return "".join(c if c.isprintable() else "?" for c in label).replace("$", r"\$")
