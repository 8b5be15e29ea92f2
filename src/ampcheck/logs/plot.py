"""A picture of a comparison: both curves, and their gap inside its band."""

import math
import warnings
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.files import atomic_file
from ampcheck.logs.comparison import OUTLINE_POINTS, Comparison
from ampcheck.logs.curve import Curve

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


def plot_format(path: Path) -> str:
    if (suffix := path.suffix[1:].lower()) not in FORMATS:
        raise UsageError(f"--plot {path} must end in one of .{', .'.join(FORMATS)}.")
    return suffix


def write_plot(path: Path, curves: dict[str, Curve], comparison: Comparison, title: str) -> None:
    """`curves` holds the baseline and then the candidate, by their labels."""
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
    """Between dollar signs, matplotlib would read a formula."""
    return "".join(c if c.isprintable() else "?" for c in label).replace("$", r"\$")
