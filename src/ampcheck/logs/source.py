"""Reads a file's lines in any compression and encoding, without colour codes."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from charset_normalizer import from_bytes
from xopen import xopen

from ampcheck.errors import UsageError

LINE_LIMIT = 1 << 20
TOO_LONG = f"longer than the limit of {LINE_LIMIT} characters (1 MiB). Check that this is a log"
STANDARD_INPUT = Path("-")

Line = tuple[int, str]  # the number, and the text with its line end

_SAMPLE_BYTES = 1 << 16
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
_BINARY_FORMATS = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet. Save the sheet as CSV",
    rb"PAR1": "a Parquet file. Convert it to CSV",
    rb":W&B": "W&B's own binary record. Export the loss chart as CSV",
    rb"(?s).{12,40}brain\.Event": "a TensorBoard event file. Download the loss as CSV or JSON",
}
# Colour codes, also as they look once an editor or a CI has spelled out their first byte.
_DECORATION = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|(?:\^\[|#033|␛)\[[0-9;]*m|[\x00\ufeff]")
_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d[T ]|\d\d[./]\d\d[./]\d{4} |[A-Z][a-z]{2} [ \d]\d )"
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_CI_PREFIX = re.compile(
    rf"\A(?:[^\t]{{1,200}}\t[^\t]{{1,200}}\t(?=\d{{4}}-\d\d-\d\dT))?"  # `gh run view --log`
    rf"(?:\[{_DATE}?{_TIME}\]:?|{_DATE}?{_TIME})(?: \d\d[OE]\+?)?(?:[ \t]|$)",  # GitLab adds 00O
    re.IGNORECASE,
)


def read_pieces(path: Path) -> Iterator[Line]:
    """Yield numbered lines. A line over the limit comes in pieces that share its number."""
    try:
        # Given a descriptor, xopen goes by the content: downloads often keep a stale ".gz".
        with (
            sys.stdin.buffer
            if path == STANDARD_INPUT
            else open(os.open(path, os.O_RDONLY), "rb") as raw
        ):
            text, number = _as_text(raw), 1
            while piece := text.readline(LINE_LIMIT + 1):
                yield number, piece
                number += piece[-1] == "\n"
    except Exception as error:  # each of xopen's decompressors has its own kind
        reason = getattr(error, "strerror", None) or error
        fix = "" if isinstance(error, UsageError) else ". Check the path and the file."
        raise UsageError(f"cannot be read: {reason}{fix}") from error


def _as_text(raw: BinaryIO) -> io.TextIOWrapper:
    stream = io.BufferedReader(cast(io.RawIOBase, xopen(raw, "rb", threads=0)), _SAMPLE_BYTES)
    sample = stream.peek()
    for magic, description in _BINARY_FORMATS.items():
        if re.match(magic, sample):
            raise UsageError(f"this is {description}.")
    # A rotated log's leading zeros, colour codes and a cut character say nothing of the encoding.
    sample = re.sub(rb"\A\0{3,}", b"", sample).replace(b"\x1b", b" ").rstrip(bytes(range(128, 256)))
    if not (guess := from_bytes(sample, cp_isolation=_ENCODINGS, threshold=100).best()):
        raise UsageError("this is a binary file, not a text log. Export the loss as CSV.")
    return io.TextIOWrapper(stream, guess.encoding, "replace")


def whole_lines(pieces: Iterable[Line]) -> Iterator[Line]:
    for number, piece in pieces:
        if len(piece) > LINE_LIMIT and piece[-1] != "\n":
            raise UsageError(f"line {number} is {TOO_LONG}, or remove that line.")
        yield number, undecorated(piece)


def undecorated(line: str) -> str:
    return _DECORATION.sub("", line)


def without_ci_prefix(line: str) -> str:
    """Return the line without the time that a CI wrote before it."""
    return _CI_PREFIX.sub("", line)
