"""Tells the formats apart, by content alone, and reads the curve."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.logs.collector import Collector
from ampcheck.logs.curve import Curve
from ampcheck.logs.document import DocumentReader, find_opening
from ampcheck.logs.folder import NoLossError, read_folder
from ampcheck.logs.json_stream import JsonStream
from ampcheck.logs.pattern import compile_pattern, read_pattern
from ampcheck.logs.source import (
    LINE_LIMIT,
    Line,
    bare,
    read_pieces,
    undecorated,
    whole_lines,
)
from ampcheck.logs.table import find_header, read_table
from ampcheck.logs.text import read_text

_HEAD_LINES = 1000


@dataclass(frozen=True)
class Selection:
    """What to read, where a file does not make it plain."""

    column: str | None = None
    pattern: str | None = None
    case: str | None = None


def read_curve(path: Path, selection: Selection | None = None) -> Curve:
    """The curve of a file, a folder or "-". It has at least one point, and its steps rise."""
    chosen = selection or Selection()
    if chosen.column and chosen.pattern:
        raise UsageError("--column and --pattern both say where the loss is. Give one of them.")
    pattern = compile_pattern(chosen.pattern) if chosen.pattern else None

    def read_file(file: Path) -> Curve:
        try:
            return _read(read_pieces(file), chosen, pattern)
        except UsageError as error:
            raise type(error)(f"{file}: {error}") from error

    return read_folder(path, read_file) if os.path.isdir(path) else read_file(path)


def _read(pieces: Iterator[Line], selection: Selection, pattern: re.Pattern[str] | None) -> Curve:
    collector = Collector(selection.column)
    head = _take_head(pieces)
    document = None
    if pattern:
        read_pattern(pattern, whole_lines(itertools.chain(head, pieces)), collector)
    elif (opening := find_opening(head)) is not None:
        number, text = head[opening]
        rest = itertools.chain(head[opening + 1 :], pieces)
        stream = JsonStream((number, bare(text)), rest)
        document = DocumentReader(stream, collector, selection.case)
        # JSON Lines goes on here, and so does a log that opens by printing its configuration.
        read_text(whole_lines(document.read()), collector)
    else:
        lines = list(whole_lines(head))
        if header := find_header(lines, collector):
            below = itertools.chain(lines[header.index + 1 :], whole_lines(pieces))
            read_table(header, below, collector)
        else:
            read_text(itertools.chain(lines, whole_lines(pieces)), collector)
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


def _take_head(pieces: Iterator[Line]) -> list[Line]:
    head, size = [], 0
    for piece in pieces:
        head.append(piece)
        size += len(piece[1])
        if len(head) >= _HEAD_LINES or size > LINE_LIMIT:
            break
    return head
