"""Reads JSON documents: trainer_state.json, exports of rows or columns, and our own results."""

import itertools
import re
from collections.abc import Iterator, Sequence

import json_stream
from json_stream.base import StreamingJSONList, StreamingJSONObject

from ampcheck.errors import UsageError
from ampcheck.logs.collector import Collector, listed
from ampcheck.logs.curve import Curve
from ampcheck.logs.names import Match, match_loss, words
from ampcheck.logs.records import add_object
from ampcheck.logs.series import Position
from ampcheck.logs.source import LINE_LIMIT, TOO_LONG, Line, undecorated, without_ci_prefix
from ampcheck.logs.text import LOSS_PATTERN
from ampcheck.logs.values import is_blank, parse_number

_OPENING = re.compile(r"""\s*(?:(?:\[\s*)?\{\s*"|\[\s*\[(?:\s*[\w.+"]+\s*,){2})""")
_LAST_COMMA = re.compile(r",(?=\s*(?:[\]}]|$))")
_TITLE_LINES = 20
_MAX_FIELDS = 1000


def find_opening(head: Sequence[Line]) -> int | None:
    """Return the index of the line on which a document opens, if only titles come before it."""
    lines = [without_ci_prefix(undecorated(text[:400])) for _, text in head[: _TITLE_LINES + 5]]
    for index, line in enumerate(lines[:_TITLE_LINES]):
        if line.strip() and _OPENING.match("".join(lines[index : index + 5])):
            return index
        if LOSS_PATTERN.search(line.lower()):
            break
    return None


class DocumentReader:
    """Streams a JSON document with json-stream, which accepts the bare NaN that Python writes."""

    def __init__(self, pieces: Iterator[Line], collector: Collector) -> None:
        self.cases: list[str] = []
        self.precision = ""
        self._pieces, self._collector = pieces, collector
        self._chosen = self._line = self._unparsed = 0
        self._is_between_documents = False
        self._failure: UsageError | None = None

    def read(self) -> Iterator[Line]:
        """Read the document, or several that are indented, and give the lines that follow."""
        try:
            for document in json_stream.load_many(self._feed()):
                self._is_between_documents = False
                self._read_item(document, "")
                self._is_between_documents = True
        except (ValueError, OSError, RecursionError) as error:
            if isinstance(error, UsageError):
                raise
            if not self._is_between_documents and not self._failure:
                raise UsageError(
                    f"line {self._line} is not valid JSON ({error}). The file may be cut short: "
                    "save it again, or correct that line."
                ) from error
        if self._failure:
            raise self._failure
        if self.cases and self._chosen != 1:
            case = self._collector.selection.case
            held = f"{case!r} more than once" if self._chosen else f"no case {case!r}"
            raise UsageError(
                f"these results hold {held if case else 'several cases'}. "
                f"Choose one of {listed(self.cases)} with --case."
            )
        return self._pieces

    def _feed(self) -> Iterator[str]:
        try:
            for number, piece in self._pieces:
                text = piece if number == self._line else without_ci_prefix(undecorated(piece))
                if self._is_between_documents and (start := text.strip()):
                    if start != "{" and not (self.cases and start[0] == "{"):
                        self._pieces = itertools.chain([(number, piece)], self._pieces)
                        return
                    self._is_between_documents = False
                if self._unparsed > LINE_LIMIT:
                    raise UsageError(f"line {number}: a value is {TOO_LONG}.")
                self._line, self._unparsed = number, self._unparsed + len(text)
                yield _LAST_COMMA.sub(" ", text) or " "
        except UsageError as error:  # the parser would wrap it in an error of its own
            self._failure = error

    def _read_item(self, item: object, key: str) -> None:
        self._unparsed = 0
        if isinstance(item, StreamingJSONObject):
            self._read_object(item, key)
        elif isinstance(item, StreamingJSONList):
            numbers: list[object] = []
            for element in item:
                self._read_item(element, key)
                if len(numbers) < 4 and isinstance(element, int | float | str):
                    numbers.append(element)
            if len(numbers) == 3 and key in ("", "data") and parse_number(numbers[0]):
                # TensorBoard and VisualDL export [wall time, step, value].
                place = Position(self._line, numbers[1])
                self._collector.add("value", Match.LIKELY, numbers[2], place)

    def _read_object(self, fields: StreamingJSONObject, parent: str) -> None:
        collector, line = self._collector, self._line
        step_names = collector.selection.step_names
        scalars: dict[str, object] = {}
        columns: dict[str, Curve] = {}
        for key, value in itertools.islice(fields.items(), _MAX_FIELDS):
            if not isinstance(value, StreamingJSONList):
                is_object = isinstance(value, StreamingJSONObject)
                scalars[key] = json_stream.to_standard_types(value) if is_object else value
                if scalars.get("format") == "ampcheck-results" and scalars.get("version", 1) != 1:
                    raise UsageError(f"version={value!r:.40} is a newer format. Upgrade ampcheck.")
            elif words(key) in step_names or match_loss(key, collector.column) is not None:
                columns[key] = self._read_column(key, value)
            else:
                collector.note_other_names([key])
                self._read_item(value, words(key))
        if parent == "log history" and not collector.column:
            scalars.pop("train_loss", None)  # the mean over the whole run
        plain = {words(key): value for key, value in scalars.items()}
        steps = next((c for key, c in columns.items() if words(key) in step_names), None)
        has_losses = any("losses" in key for key in columns)
        if is_case := "case" in plain and ("verdict" in plain or has_losses):
            if not self._choose(str(plain["case"]), str(plain.get("precision", ""))):
                return
        elif all(len(column) <= 1 for column in columns.values()):
            singles = {key: column[0][1] for key, column in columns.items() if column}
            add_object(collector, line, scalars | singles)
            return
        for key, column in columns.items():
            if (match := match_loss(key, collector.column)) is None:
                continue
            if steps is not None and column and column[-1][0] >= len(steps):
                raise UsageError(f"{key!r:.40} has more values than there are steps. Correct it.")
            for index, loss in column:
                step = steps[index][1] if steps else index if is_case else None
                collector.add(key, match, loss, Position(line, step))

    def _read_column(self, key: str, values: StreamingJSONList) -> Curve:
        column = Curve()
        for index, value in enumerate(values):
            self._unparsed = 0
            if number := parse_number(list(value) if type(value) is type(values) else value):
                column.append(index, number[0])
            elif is_blank(value):
                message = f"line {self._line}: a gap in {key!r:.40} is left out"
                self._collector.notices.add("gap", message)
            else:
                raise UsageError(
                    f"line {self._line}: {value!r:.40} in {key!r:.40} is not a number. Correct it."
                )
        return column

    def _choose(self, case: str, precision: str) -> bool:
        """Return whether this is the wanted case, ignoring letter case and word order."""
        self.cases.append(case)
        wanted = self._collector.selection.case or case
        if is_chosen := sorted(words(wanted).split()) == sorted(words(case).split()):
            self._chosen, self.precision = self._chosen + 1, precision
        return is_chosen
