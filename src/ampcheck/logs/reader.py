"""Finds the log that a path means, detects its format from the content, and reads its curve."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.logs.collector import Collector, listed
from ampcheck.logs.curve import Curve
from ampcheck.logs.document import DocumentReader, find_opening
from ampcheck.logs.names import Selection
from ampcheck.logs.records import find_header, read_table
from ampcheck.logs.source import LINE_LIMIT, Line, read_pieces, undecorated, whole_lines
from ampcheck.logs.text import compile_pattern, read_text

_HEAD_LINES = 1000
_RANK_LOG = re.compile(r"(?i)(?:workerlog\.|rank[-_]?)(\d+)(?:\.(?:log|txt|gz|bz2|xz|zst))*")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


class NoLossError(UsageError):
    """A file that can be read but holds no loss, as the logs of most ranks do."""


def read_curve(path: Path, selection: Selection | None = None) -> Curve:
    """Read a file, a folder or "-". The curve has at least one point, and its steps rise."""
    chosen = selection or Selection()
    if chosen.pattern and (chosen.column or chosen.step):
        raise UsageError("--pattern says what --column and --step do. Give one of them.")
    if chosen.restart not in (None, "", "epoch", "run"):
        raise UsageError(f"--restart {chosen.restart!r} is unknown: choose epoch or run.")
    pattern = compile_pattern(chosen.pattern) if chosen.pattern else None

    def read_file(file: Path) -> Curve:
        try:
            return _read(read_pieces(file), chosen, pattern)
        except UsageError as error:
            raise type(error)(f"{file}: {error}") from error

    return _read_folder(path, read_file) if os.path.isdir(path) else read_file(path)


def _read(pieces: Iterator[Line], selection: Selection, pattern: re.Pattern[str] | None) -> Curve:
    collector = Collector(selection)
    head: list[Line] = []
    size = 0
    while len(head) < _HEAD_LINES and size <= LINE_LIMIT and (piece := next(pieces, None)):
        head.append(piece)
        size += len(piece[1])
    document = None
    if not pattern and (opening := find_opening(head)) is not None:
        document = DocumentReader(itertools.chain(head[opening:], pieces), collector)
        # JSON Lines goes on here, and so does a log that opens by printing its configuration.
        read_text(whole_lines(document.read()), collector, None)
    elif not pattern and (header := find_header(list(whole_lines(head)), collector)):
        below = itertools.chain(head[header.position + 1 :], pieces)
        read_table(header, whole_lines(below), collector)
    else:
        read_text(whole_lines(itertools.chain(head, pieces)), collector, pattern)
    if (curve := collector.finish()) is not None:
        curve.precision = document.precision if document else ""
        return curve
    if not any(undecorated(text).strip() for _, text in head):
        raise NoLossError("the file is empty. Check that the run or the export finished.")
    if any("\0" in text for _, text in head):
        raise NoLossError("this is a binary file, not a text log. Export the loss as CSV.")
    if pattern:
        raise NoLossError(f"--pattern {selection.pattern!r} finds no loss on any line.")
    if document and document.cases and not selection.column:
        raise NoLossError("that case has no losses: it was skipped, or ended before a step.")
    raise NoLossError(collector.why_empty())


def _read_folder(folder: Path, read_file: Callable[[Path], Curve]) -> Curve:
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
    """Read the lowest rank that has a loss, unless another rank's loss is not finite."""
    found: dict[Path, Curve] = {}
    for log in logs:
        with contextlib.suppress(NoLossError):
            found[log] = read_file(log)
    if not found:
        raise UsageError(
            f"{folder}: no training loss found in {listed(log.name for log in logs)}. Look there "
            "for an early crash, or name the loss with --column or --pattern."
        )
    # PaddleNLP's pipeline stages before the last print a loss of 0.
    real = [log for log in found if any(loss for _, loss in found[log])]
    best = min(real or found, key=lambda log: not found[log].first_not_finite())
    curve = found[best]
    differing = [
        log.name
        for log in real
        if any(repr(a) != repr(b) for a, b in itertools.zip_longest(curve, found[log]))
    ]
    others = f"; the curve differs in {listed(differing)}" if differing else ""
    curve.notices.insert(0, f"reading {best.relative_to(folder)}{others}")
    curve.ambiguities = [f"{log.name}: {text}" for log in found for text in found[log].ambiguities]
    return curve
