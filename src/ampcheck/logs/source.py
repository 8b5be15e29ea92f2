"""A file's lines, whatever its compression, encoding, line ends and decoration."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ampcheck.errors import UsageError

LINE_LIMIT = 1 << 20
STANDARD_INPUT = Path("-")

Line = tuple[int, str]
"""A line's number, and its text with its line end."""

_SNIFFED_BYTES = 1 << 16
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh9": bz2, b"\xfd7zXZ": lzma}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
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
    rf"(?:[^\t]{{1,200}}\t[^\t]{{1,200}}\t(?=\d{{4}}-\d\d-\d\dT))?"  # `gh run view --log`
    rf"(?:\[{_DATE}?{_TIME}\]:?|{_DATE}?{_TIME})(?: \d\d[OE]\+?)?(?:[ \t]|$)",  # GitLab adds 00O
    re.IGNORECASE,
)


def read_pieces(path: Path) -> Iterator[Line]:
    """A line over the limit comes in several pieces of one number."""
    try:
        with contextlib.ExitStack() as stack:
            raw = (
                sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
            )
            text = stack.enter_context(_decode(raw))
            number = 1
            while piece := text.readline(LINE_LIMIT + 1):
                yield number, piece
                number += piece[-1] == "\n"
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot be read: {reason}. Check the path and the file.") from error


def whole_lines(pieces: Iterable[Line]) -> Iterator[Line]:
    for number, piece in pieces:
        if len(piece) > LINE_LIMIT and piece[-1] != "\n":
            raise UsageError(
                f"line {number} is longer than the limit of {LINE_LIMIT} characters (1 MiB). "
                "Check that this is a training log, or remove that line."
            )
        yield number, undecorated(piece)


def undecorated(line: str) -> str:
    return _DECORATION.sub("", line)


def without_ci_prefix(line: str) -> str:
    """The line without the time that a CI wrote before it."""
    prefix = _CI_PREFIX.match(line)
    return line[prefix.end() :] if prefix else line


def bare(line: str) -> str:
    return without_ci_prefix(undecorated(line))


def _decode(raw: Any) -> io.TextIOWrapper:
    head = raw.read(_SNIFFED_BYTES)
    for magic, module in _DECOMPRESSORS.items():
        if head.startswith(magic):
            raw = module.open(_Rejoined(head, raw))
            head = raw.read(_SNIFFED_BYTES)
    for magic, description in _BINARY_FORMATS.items():
        if re.match(magic, head):
            raise UsageError(f"this is {description}.")
    return io.TextIOWrapper(io.BufferedReader(_Rejoined(head, raw)), _encoding(head), "replace")


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    could_be_chinese = re.search(rb"[\x81-\xfe]{2}", head)
    for encoding in ["utf-8", "gb18030"] if could_be_chinese else ["utf-8"]:
        with contextlib.suppress(UnicodeError):
            codecs.getincrementaldecoder(encoding)().decode(head)
            return encoding
    # A killed process can leave a broken character in a file that is otherwise UTF-8.
    return "cp1252" if head.decode(errors="ignore").isascii() else "utf-8"


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or int(self._rest.readinto(buffer))
