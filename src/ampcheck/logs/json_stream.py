"""Walks a JSON document of any size.

The streaming parsers on offer refuse the bare NaN that Python's trainers write, and a NaN is
what matters most here.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from ampcheck.errors import UsageError
from ampcheck.logs.source import LINE_LIMIT, Line, bare

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_READ_AHEAD = 1 << 12
_DEEPEST = 100


class JsonStream:
    def __init__(self, first: Line, pieces: Iterator[Line]) -> None:
        self.line, self._text = first
        """The number of the line that is being read."""
        self._pieces = pieces
        self._at = 0
        self._depth = 0
        self._last_line_read = self.line

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def opens_indented_object(self) -> bool:
        return self.peek() == "{" and self._text.startswith("{\n", self._at)

    def value(self) -> Any:
        """The next value, whole. It must fit in the limit for a line."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                # A number may go on in the part that is not read yet.
                if len(self._text) - end > 2 or not self._read_more():
                    self._advance(end)
                    return value
            except json.JSONDecodeError as error:
                may_go_on = self._text.find("\n", error.pos) < 0
                if may_go_on and len(self._text) - self._at > LINE_LIMIT:
                    raise UsageError(
                        f"line {self.line} starts a JSON value longer than the limit of "
                        f"{LINE_LIMIT} characters (1 MiB). Check that this is a training log."
                    ) from error
                if not may_go_on or not self._read_more():
                    self._advance(error.pos)
                    raise self._invalid(error.msg) from error
            except (ValueError, RecursionError) as error:
                raise self._invalid("a value is too large or too deeply nested") from error

    def items(self) -> Iterator[None]:
        """Enter an array or an object. The caller reads one item at each turn."""
        closer = "]" if self.peek() == "[" else "}"
        self._at += 1
        self._depth += 1
        if self._depth > _DEEPEST:
            raise self._invalid(f"it is nested deeper than the limit of {_DEEPEST}")
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self._expect(",")
        self._at += 1
        self._depth -= 1

    def keys(self) -> Iterator[str]:
        """Enter an object. The caller reads each key's value."""
        for _ in self.items():
            key = str(self.value())
            self._expect(":")
            yield key

    def rest(self) -> Iterator[Line]:
        """The lines after what was read."""
        unread = self._text[self._at :]
        yield from enumerate(re.findall(r"[^\n]*\n|[^\n]+", unread), self.line)
        yield from self._pieces

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._invalid(f"Expecting {character!r}")
        self._at += 1

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double what is held, so that parsing a value again and again stays linear."""
        wanted = max(len(self._text) - self._at, _READ_AHEAD)
        parts = []
        for number, piece in self._pieces:
            parts.append(bare(piece) if number != self._last_line_read else piece)
            self._last_line_read = number
            if (wanted := wanted - len(piece)) <= 0:
                break
        if parts:
            self._text, self._at = self._text[self._at :] + "".join(parts), 0
        return bool(parts)

    def _invalid(self, reason: str) -> UsageError:
        return UsageError(
            f"line {self.line} is not valid JSON ({reason}). The file may be cut short: "
            "save it again, or correct that line."
        )
