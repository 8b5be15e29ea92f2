"""A folder: the logs of a launch's ranks, a trainer's output, or the suite's results."""

import contextlib
import itertools
import re
from collections.abc import Callable
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.logs.collector import listed
from ampcheck.logs.curve import Curve

_RANK_LOG = re.compile(r"(?i)(?:workerlog\.|rank[-_]?)(\d+)(?:\.(?:log|txt|gz|bz2|xz|zst))*")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


class NoLossError(UsageError):
    """A file that can be read but holds no loss, as the logs of most ranks do."""


def read_folder(folder: Path, read_file: Callable[[Path], Curve]) -> Curve:
    try:
        for place in (folder, folder / "log", folder / "logs"):
            if place.is_dir() and (logs := _numbered(place, _RANK_LOG)):
                return _read_ranks(folder, logs, read_file)
        names = ["trainer_state.json", "results.json", "latest/results.json"]
        states = [path / names[0] for path in reversed(_numbered(folder, _CHECKPOINT))]
        files = sorted(path for path in folder.iterdir() if path.is_file())
        known = [path for path in (*(folder / name for name in names), *states) if path.is_file()]
    except OSError as error:
        raise UsageError(f"{folder}: cannot be read: {error.strerror}.") from error
    if not known and len(files) != 1:
        held = f"Name one of its files: {listed(path.name for path in files)}"
        raise UsageError(
            f"{folder} holds no workerlog.N, rankN.log, trainer_state.json or results.json. "
            f"{held if files else 'Name the folder that does, or a log file'}."
        )
    chosen = (known or files)[0]
    curve = read_file(chosen)
    curve.notices.insert(0, f"reading {chosen.relative_to(folder)}")
    return curve


def _numbered(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    found = ((pattern.fullmatch(path.name), path) for path in folder.iterdir())
    return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]


def _read_ranks(folder: Path, logs: list[Path], read_file: Callable[[Path], Curve]) -> Curve:
    """The lowest rank that has a loss, unless another rank's loss is not finite."""
    curves: dict[Path, Curve] = {}
    for log in logs:
        with contextlib.suppress(NoLossError):
            curves[log] = read_file(log)
    if not curves:
        raise UsageError(
            f"{folder}: no training loss found in {listed(log.name for log in logs)}. Look there "
            "for an early crash, or name the loss with --column or --pattern."
        )
    # PaddleNLP's pipeline stages before the last print a loss of 0.
    real = [log for log in curves if any(loss for _, loss in curves[log])]
    best = min(real or curves, key=lambda log: not curves[log].first_not_finite())
    curve = curves[best]
    differing = [
        log.name
        for log in real
        if any(repr(a) != repr(b) for a, b in itertools.zip_longest(curve, curves[log]))
    ]
    others = f"; the curve differs in {listed(differing)}" if differing else ""
    curve.notices.insert(0, f"reading {best.relative_to(folder)}{others}")
    curve.doubts = [f"{log.name}: {doubt}" for log in curves for doubt in curves[log].doubts]
    return curve
