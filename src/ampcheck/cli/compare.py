"""`ampcheck compare`: says whether the losses of two training logs agree within the tolerance."""

import argparse
import json
import math
from pathlib import Path

from ampcheck.cases.case import parse_dtype
from ampcheck.cli.curve import SELECTION_OPTIONS, read_with_notices
from ampcheck.errors import UsageError
from ampcheck.logs.comparison import Comparison, compare, plot_format, write_plot
from ampcheck.logs.curve import Curve
from ampcheck.logs.names import Selection
from ampcheck.logs.source import STANDARD_INPUT
from ampcheck.report.documents import to_json
from ampcheck.report.terminal import plot_curves
from ampcheck.settings import load_settings
from ampcheck.text import notify, plural

_LEVELS = ("O1", "O2")
_DEFAULT_DTYPE, _DEFAULT_LEVEL = "bf16", "O1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The options from --column on apply to both files. Given twice, the first is for "
        "BASELINE and the second for CANDIDATE. Exit status: 0 within tolerance, 1 outside, "
        "2 for unusable or ambiguous input."
    )
    add = parser.add_argument
    add("baseline", type=Path, metavar="BASELINE", help="the log of the run that you trust")
    add("candidate", type=Path, metavar="CANDIDATE", help="the log of the run to judge")
    add("--dtype", metavar="D", help=f"fp32, fp16 or bf16: sets the tolerance ({_DEFAULT_DTYPE})")
    add("--level", metavar="L", help=f"O1 or O2: sets the tolerance ({_DEFAULT_LEVEL})")
    add("--rtol", type=_tolerance, metavar="R", help="the relative tolerance, over the suite's")
    add("--atol", type=_tolerance, metavar="A", help="the absolute tolerance, over the suite's")
    add("--shift", type=int, default=0, metavar="N", help="add N to the candidate's steps")
    add("--from", dest="start", type=int, metavar="STEP", help="leave out the earlier steps")
    add("--until", type=int, metavar="STEP", help="leave out the later steps")
    add("--plot", type=Path, metavar="FILE", help="draw both curves, as .png, .svg or .pdf")
    add("--json", action="store_true", help="print the verdict as JSON")
    for name, (metavar, summary) in SELECTION_OPTIONS.items():
        add(f"--{name}", action="append", default=[], metavar=metavar, help=summary)


def run(arguments: argparse.Namespace) -> int:
    _precision(arguments, "")  # a mistake in an option should not wait for a long file
    if arguments.plot:
        plot_format(arguments.plot)
    if arguments.baseline == arguments.candidate == STANDARD_INPUT:
        raise UsageError(
            "standard input can be only one of the two logs. Name a file for the other."
        )
    tolerances = load_settings(Path.cwd()).tolerances
    baseline, candidate = _read(arguments, 0), _read(arguments, 1)
    dtype, level = _precision(arguments, candidate.precision)
    bounds = tolerances.bounds(dtype, level)
    rtol = bounds["loss_rtol"] if arguments.rtol is None else arguments.rtol
    atol = bounds["loss_atol"] if arguments.atol is None else arguments.atol
    result = compare(baseline, candidate, rtol, atol)
    verdict = "fail" if result.findings else "pass"
    tolerance = f"rtol {rtol:g}, atol {atol:g}"
    if arguments.rtol is None or arguments.atol is None:
        tolerance += f", for {dtype} {level or ''}".rstrip()

    if arguments.json:
        document = {
            "format": "ampcheck-comparison",
            "version": 1,
            "verdict": verdict,
            "baseline": _about(arguments.baseline, baseline),
            "candidate": _about(arguments.candidate, candidate),
            **{"dtype": dtype, "level": level, "rtol": rtol, "atol": atol},
            **{key: value for key, value in vars(result).items() if key != "outline"},
        }
        print(json.dumps(to_json(document), indent=2))
    else:
        print(f"{verdict}: {_describe(result, baseline, candidate, tolerance)}")
    if arguments.plot:
        curves = {
            f"baseline: {arguments.baseline.name}": baseline,
            f"candidate: {arguments.candidate.name}": candidate,
        }
        title = f"{verdict}: {result.steps_compared} steps compared ({tolerance})"
        write_plot(arguments.plot, curves, result, title)
        notify(f"wrote {arguments.plot}")
    return 1 if result.findings else 0


def _tolerance(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} must be a finite number, 0 or more, such as 0.01")


def _precision(arguments: argparse.Namespace, recorded: str) -> tuple[str, str | None]:
    """Return the dtype and the level. The options override those `recorded` in a results file."""
    dtype, level, *_ = [*recorded.split("-"), ""]
    dtype = parse_dtype(arguments.dtype or dtype or _DEFAULT_DTYPE)
    level = (arguments.level or level or _DEFAULT_LEVEL).strip().upper()
    level = {"1": "O1", "01": "O1", "2": "O2", "02": "O2"}.get(level, level)
    if level not in _LEVELS:
        raise UsageError(f"level={arguments.level or level!r} is unknown: choose O1 or O2.")
    return dtype, None if dtype == "fp32" else level


def _read(arguments: argparse.Namespace, side: int) -> Curve:
    choices = {}
    for name in SELECTION_OPTIONS:
        if len(given := getattr(arguments, name)) > 2:
            raise UsageError(f"give --{name} once for both logs, or twice: once for each.")
        choices[name] = given[side % len(given)] if given else None
    path = (arguments.baseline, arguments.candidate)[side]
    curve = read_with_notices(path, Selection(**choices))
    shift = arguments.shift * side
    first = -math.inf if arguments.start is None else arguments.start
    last = math.inf if arguments.until is None else arguments.until
    if not shift and first <= curve[0][0] and curve[-1][0] <= last:
        return curve
    if abs(shift) >= 1 << 62:
        raise UsageError(f"--shift {shift} is beyond any step. Give a smaller one.")
    if not (kept := curve.within(first, last, shift)):
        raise UsageError(f"{path} has no step from {first} to {last}. Check --from and --until.")
    return kept


def _about(path: Path, curve: Curve) -> dict[str, object]:
    return {
        "path": str(path),
        "steps": len(curve),
        "first_step": curve[0][0],
        "last_step": curve[-1][0],
        "notices": curve.notices,
    }


def _describe(result: Comparison, baseline: Curve, candidate: Curve, tolerance: str) -> str:
    count = result.steps_compared
    lines = [f"compared {plural(count, 'step')} ({tolerance})"]
    if worst := result.worst:
        lines.append(
            f"{result.steps_outside} outside the tolerance from step {result.first_step} to "
            f"{result.last_step}; the worst is step {worst.step}, at {worst.usage:.3g} of its bound"
        )
    if alone := [
        f"{len(curve) - count} only in the {name}"
        for name, curve in (("baseline", baseline), ("candidate", candidate))
        if len(curve) > count
    ]:
        lines.append(f"steps not compared: {', '.join(alone)}")
    lines += map(str, result.findings)
    if result.findings and result.outline:
        plot = plot_curves(
            [point.candidate for point in result.outline],
            [point.baseline for point in result.outline],
            labels=("candidate", "baseline"),
            steps=[point.step for point in result.outline],
        )
        lines += ["", plot]
    return "\n".join(lines)
