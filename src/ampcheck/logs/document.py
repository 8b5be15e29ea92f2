"""JSON documents: trainer_state.json, exports of rows or columns, and the suite's own results."""

import re
from collections.abc import Iterator, Sequence

from ampcheck.errors import UsageError
from ampcheck.logs.collector import Collector, listed
from ampcheck.logs.curve import Curve
from ampcheck.logs.json_stream import JsonStream
from ampcheck.logs.names import STEP_NAMES, Match, match_loss, words
from ampcheck.logs.records import add_object
from ampcheck.logs.source import Line, bare
from ampcheck.logs.text import mentions_a_loss
from ampcheck.logs.values import is_blank, parse_number, parse_step

_OPENING = re.compile(r"""\s*(?:(?:\[\s*)?\{\s*"|\[\s*\[(?:\s*[\w.+"]+\s*,){2})""")
_TITLE_LINES = 20
_MOST_FIELDS = 1000
_RESULTS_VERSION = 1


def find_opening(head: Sequence[Line]) -> int | None:
    """The index of the line on which a document opens, if only titles come before it."""
    lines = [bare(text[:400]) for _, text in head[: _TITLE_LINES + 5]]
    for index, line in enumerate(lines[:_TITLE_LINES]):
        if line.strip() and _OPENING.match("".join(lines[index : index + 5])):
            return index
        if mentions_a_loss(line):
            break
    return None


class DocumentReader:
    def __init__(self, stream: JsonStream, collector: Collector, case: str | None) -> None:
        self.cases: list[str] = []
        self.precision = ""
        self._stream, self._collector, self._wanted_case = stream, collector, case
        self._chosen: list[str] = []

    def read(self) -> Iterator[Line]:
        """Read the document, or several that are indented, and give the lines that follow."""
        if self._stream.peek() == "[":
            self._read_rows(may_hold_cases=True)
        else:
            while self._read_object() and self._stream.peek() == "{":
                pass  # one case a line
            while self._stream.opens_indented_object():
                self._read_object()
        if self.cases and len(self._chosen) != 1:
            wanted = f"no case {self._wanted_case!r}" if self._wanted_case else "several cases"
            if len(self._chosen) > 1 and self._wanted_case:
                wanted = f"{self._wanted_case!r} more than once"
            raise UsageError(
                f"these results hold {wanted}. Choose one of {listed(self.cases)} with --case."
            )
        return self._stream.rest()

    def _read_rows(self, *, may_hold_cases: bool, key: str = "") -> None:
        stream, collector = self._stream, self._collector
        for _ in stream.items():
            opener, line = stream.peek(), stream.line
            if opener == "{" and may_hold_cases:  # a case can be too long to read in one piece
                may_hold_cases = self._read_object()
            elif isinstance(row := stream.value(), dict):
                if key == "log_history" and not collector.column:
                    row.pop("train_loss", None)  # the mean over the whole run
                add_object(collector, line, row)
            elif isinstance(row, list) and len(row) == 3 and key in ("", "data"):
                # TensorBoard and VisualDL export [wall time, step, value].
                collector.add(line, "value", Match.LIKELY, row[2], row[1])

    def _read_object(self) -> bool:
        """Whether the object was one of the suite's cases."""
        stream, line = self._stream, self._stream.line
        scalars: dict[str, object] = {}
        columns: dict[str, Curve] = {}
        for key in stream.keys():  # noqa: SIM118 - not a dict
            name = words(key)
            if len(scalars) + len(columns) > _MOST_FIELDS:
                stream.value()
            elif stream.peek() != "[":
                scalars[key] = stream.value()
                _check_version(scalars)
            elif name in STEP_NAMES or self._could_be_losses(key):
                columns[key] = self._read_column(key)
            else:
                self._collector.pass_over([key])
                self._read_rows(may_hold_cases=name == "cases", key=name.replace(" ", "_"))
        plain = {words(key): value for key, value in scalars.items()}
        has_losses = any("losses" in key for key in columns)
        if is_case := "case" in plain and ("verdict" in plain or has_losses):
            self._add_case(line, str(plain["case"]), str(plain.get("precision", "")), columns)
        elif any(len(column) > 1 for column in columns.values()):
            self._add_columns(line, columns)
        else:
            singles = {key: column[0][1] for key, column in columns.items() if column}
            add_object(self._collector, line, scalars | singles)
        return is_case

    def _could_be_losses(self, key: str) -> bool:
        return match_loss(key, self._collector.column) is not None and words(key) != "loss band"

    def _read_column(self, key: str) -> Curve:
        column = Curve()
        for index, _ in enumerate(self._stream.items()):
            value = self._stream.value()
            if number := parse_number(value):
                column.append(index, number[0])
            elif is_blank(value):
                message = f"line {self._stream.line}: a gap in {key!r:.40} is left out"
                self._collector.notices.add("gap", message)
            else:
                raise UsageError(
                    f"line {self._stream.line}: {value!r:.40} in {key!r:.40} is not a number. "
                    "Correct it."
                )
        return column

    def _add_case(self, line: int, case: str, precision: str, columns: dict[str, Curve]) -> None:
        self.cases.append(case)
        # Like `ampcheck run`, take a name in any letter case and word order.
        if sorted(words(self._wanted_case or case).split()) != sorted(words(case).split()):
            return
        self._chosen.append(case)
        if len(self._chosen) == 1:
            self.precision = precision
            for key, match, column in self._loss_columns(columns):
                for step, loss in column:
                    self._collector.add(line, key, match, loss, step)

    def _add_columns(self, line: int, columns: dict[str, Curve]) -> None:
        steps = next((column for key, column in columns.items() if words(key) in STEP_NAMES), None)
        for key, match, column in self._loss_columns(columns):
            if steps is not None and column and column[-1][0] >= len(steps):
                raise UsageError(f"{key!r:.40} has more values than there are steps. Correct it.")
            for index, loss in column:
                self._collector.add(line, key, match, loss, steps[index][1] if steps else None)

    def _loss_columns(self, columns: dict[str, Curve]) -> Iterator[tuple[str, Match, Curve]]:
        for key, column in columns.items():
            if (match := match_loss(key, self._collector.column)) is not None:
                yield key, match, column


def _check_version(fields: dict[str, object]) -> None:
    version = fields.get("version", _RESULTS_VERSION)
    if fields.get("format") == "ampcheck-results" and parse_step(version, ".") != _RESULTS_VERSION:
        raise UsageError(
            f"these results have version={version!r:.40}, and this release reads version "
            f"{_RESULTS_VERSION}. Upgrade ampcheck."
        )
