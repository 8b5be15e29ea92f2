"""Tells the formats apart, by content alone, and reads the curve."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.logs.collector import Collector
from ampcheck.logs.curve import Curve
from ampcheck.logs.document import DocumentReader, find_opening
from ampcheck.logs.folder import NoLossError, read_folder
from ampcheck.logs.names import Selection
from ampcheck.logs.source import LINE_LIMIT, Line, read_pieces, undecorated, whole_lines
from ampcheck.logs.table import find_header, read_table
from ampcheck.logs.text import compile_pattern, read_text

_HEAD_LINES = 1000


def read_curve(path: Path, selection: Selection | None = None) -> Curve:
    """The curve of a file, a folder or "-". It has at least one point, and its steps rise."""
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

    return read_folder(path, read_file) if os.path.isdir(path) else read_file(path)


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
        below = itertools.chain(head[header.index + 1 :], pieces)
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
