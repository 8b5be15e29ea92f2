"""A folder: the logs of a launch's ranks, a trainer's output, or the suite's results."""

import itertools
import math
import re
from collections.abc import Callable
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.logs.collector import listed
from ampcheck.logs.curve import Curve

_RANK_LOG = re.compile(r"(?:workerlog\.|rank[-_]?)(\d+)(?:\.log|\.txt)?(?:\.gz)?", re.IGNORECASE)
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_NOT_FINITE, _ORDINARY, _ONLY_ZEROS = range(3)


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
    best: tuple[int, Path, Curve] | None = None
    differing = []
    for log in logs:
        try:
            curve = read_file(log)
        except NoLossError:
            continue
        standing = _standing(curve)
        if best is not None and max(standing, best[0]) < _ONLY_ZEROS:
            pairs = itertools.zip_longest(curve, best[2])
            if any(repr(ours) != repr(theirs) for ours, theirs in pairs):
                differing.append(best[1].name if standing < best[0] else log.name)
        if best is None or standing < best[0]:
            best = (standing, log, curve)
    if best is None:
        raise UsageError(
            f"{folder}: no training loss found in {listed(log.name for log in logs)}. Look there "
            "for an early crash, or name the loss with --column or --pattern."
        )
    _, log, curve = best
    others = f"; the curve differs in {listed(differing)}" if differing else ""
    curve.notices.insert(0, f"reading {log.relative_to(folder)}{others}")
    return curve


def _standing(curve: Curve) -> int:
    """PaddleNLP's pipeline stages before the last print a loss of 0."""
    if not all(math.isfinite(loss) for _, loss in curve):
        return _NOT_FINITE
    return _ORDINARY if any(loss for _, loss in curve) else _ONLY_ZEROS
