"""Reads records with named fields: JSON objects, and the rows of CSV and similar tables."""

import csv
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ampcheck.errors import UsageError
from ampcheck.logs.collector import Collector
from ampcheck.logs.curve import NO_RANK
from ampcheck.logs.names import EVALUATION_WORDS, Match, Selection, match_loss, words
from ampcheck.logs.series import Position
from ampcheck.logs.source import Line, without_ci_prefix
from ampcheck.logs.values import is_blank, parse_number, parse_step

_ALIGNED = r"\s{2,}"
_SPACES = r"\s+"
_SEPARATORS = ("\t", ";", ",", "|", _ALIGNED, _SPACES)
_LINES_BELOW_HEADER = 5
_LINES_AS_EVIDENCE = 30
_SUMMARY_LABELS = {"total", "totals", "grand total", "sum", "mean", "average", "avg"}
_LOG_LINE = re.compile(r"""loss["']?: *[-+\d]""")
_ROLES = {
    "run": ("run", "run name"),
    "split": ("split", "mode", "phase", "stage"),
    "rank": ("rank", "global rank", "rank id", "local rank", "worker"),
    "epoch": ("epoch", "epoch id", "train epoch"),
    "norm": ("grad norm", "train grad norm", "gradient norm", "global norm"),
}


class Fields(NamedTuple):
    """The index of each field by its role. A "tag" field names the quantity in each row."""

    names: tuple[str, ...]
    losses: list[int]
    step: int | None
    roles: dict[str, int]


@functools.lru_cache(256)
def find_fields(names: tuple[str, ...], selection: Selection) -> Fields:
    plain, column = [words(name) for name in names], selection.column

    def find(*wanted: str) -> int | None:
        return next((plain.index(name) for name in wanted if name in plain), None)

    losses = [index for index, name in enumerate(names) if match_loss(name, column) is not None]
    if "train runtime" in plain and not column:  # a trainer's closing row holds the run's mean
        losses = [index for index in losses if plain[index] != "train loss"]
    step, value, tag = find(*selection.step_names), find("value"), None
    if value is not None and losses in ([], [value]):
        step = find(*selection.step_names, "id")
        tag = None if column and losses else find("tag", "metric", "key", "name")
        losses = [value] if step is not None and (losses or tag is not None) else []
    elif value in losses:
        losses.remove(value)
    roles = {"tag": tag} | {role: find(*wanted) for role, wanted in _ROLES.items()}
    return Fields(names, losses, step, {role: i for role, i in roles.items() if i is not None})


def add_row(collector: Collector, line: int, fields: Fields, row: Sequence[object]) -> None:
    cells = {role: row[index] for role, index in fields.roles.items()}
    if words(str(cells.get("split"))) in EVALUATION_WORDS:
        return
    epoch, rank = cells.get("epoch"), parse_step(cells.get("rank", NO_RANK), ".")
    record = dict(zip(fields.names, row, strict=False))
    place = Position(line, epoch=epoch, rank=NO_RANK if rank is None else rank, record=record)
    if fields.step is not None and not is_blank(row[fields.step]):
        place = place._replace(step=row[fields.step], counter=fields.names[fields.step])
    if str(cells.get("norm")).lower() == "nan" and all(is_blank(row[i]) for i in fields.losses):
        return collector.add("", None, None, place)
    for index in fields.losses:
        name = str(cells.get("tag", fields.names[index])).strip()
        name = f"{cells['run']} - {name}" if "run" in cells else name
        if (match := match_loss(name, collector.column)) is None:
            collector.note_other_names([name])
        elif place.counter or fields.step is None or not is_blank(row[index]):
            collector.add(name, match, row[index], place)


def add_object(collector: Collector, line: int, record: Mapping[str, object]) -> bool:
    """Add a JSON object's losses, and return whether it has a field for one."""
    flat = dict(_flatten(record, ""))
    fields = find_fields(tuple(flat), collector.selection)
    if fields.step is None:  # a similar name may then be a setting or a summary
        names = (fields.names[index] for index in fields.losses)
        limit = Match.CLOSE if collector.column or "step" in str(fields.names) else Match.EXACT
        usable = any((match_loss(name, collector.column) or 0) <= limit for name in names)
    else:
        usable = bool(fields.losses) or "norm" in fields.roles
    if usable:
        add_row(collector, line, fields, list(flat.values()))
    if not (usable and fields.losses):
        collector.note_other_names(flat)
    return usable


def _flatten(record: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count("/") < 4:
            is_wrapper = key in ("metrics", "data", "logs", "scalars")
            yield from _flatten(value, prefix if is_wrapper else f"{prefix}{key}/")
        else:
            yield prefix + key, value


class Header(NamedTuple):
    position: int  # among the lines that were searched
    separator: str
    has_ci_prefix: bool
    fields: Fields


def find_header(head: Sequence[Line], collector: Collector) -> Header | None:
    """Find the row of names that has a loss among them and numbers below."""
    lines = [(index, text) for index, (_, text) in enumerate(head) if text.strip()]
    best: Header | None = None
    for place, (index, text) in enumerate(lines):
        if best and _is_row(best, text):
            if best.fields.losses:
                return best
            collector.note_other_names(best.fields.names)
            best = None
        below = [text for _, text in lines[place + 1 : place + 1 + _LINES_AS_EVIDENCE]]
        headers = _possible_headers(index, text, collector.selection)
        confirmed = [header for header in headers if _has_numbers_below(header, below)]
        # A title such as "Training loss" can look like a header, but the real one comes later.
        best = max(filter(None, [*confirmed, best]), key=_priority, default=None)
    cells = (cell for _, text in lines for cell in re.split(r"[\s,;]+", text))
    if len(lines) > 1 and all(parse_number(cell) or is_blank(cell) for cell in cells):
        raise UsageError("there is no header row to name the losses. Add one, such as `step,loss`.")
    if len(lines) == 1 and not re.search(r"\d", lines[0][1]):
        headers = _possible_headers(*lines[0], collector.selection)
        if any(all(_priority(header)) for header in headers):
            raise UsageError("there is a header and no row below it. Export it again.")
    return None


def _priority(header: Header) -> tuple[bool, bool]:
    return header.fields.step is not None, bool(header.fields.losses)


def read_table(header: Header, lines: Iterable[Line], collector: Collector) -> None:
    fields, number = header.fields, 0

    def texts() -> Iterator[str]:
        nonlocal number
        for number, text in lines:  # noqa: B007 - the loop below reads it
            yield without_ci_prefix(text) if header.has_ci_prefix else text

    try:
        for row in _split(texts(), header.separator):
            width = len(fields.names)
            key = fields.losses[0] if fields.step is None else fields.step
            cells = row + [""] * (width - len(row))
            if not row or (not row[0][:1].isdigit() and words(row[0]) in _SUMMARY_LABELS):
                continue
            if parse_number(cells[key]):
                _check_width(number, row, header.separator, width)
            elif (again := find_fields(_names(row), collector.selection)).losses and len(row) > 1:
                fields = again  # another export was appended, perhaps with other columns
                continue
            elif not any(map(parse_number, row)) or (fields.step is not None and len(row) == 1):
                continue  # units, a rule, a code fence, a footer
            add_row(collector, number, fields, cells)
    except csv.Error as error:
        raise UsageError(
            f"line {number} is not valid CSV ({error}). Look for a stray quote at or above it."
        ) from error


def _check_width(number: int, row: list[str], separator: str, width: int) -> None:
    if any(map(str.strip, row[width:])) or (separator in (_ALIGNED, _SPACES) and len(row) != width):
        hint = "Decimal commas need quotes, or semicolons as separators" if separator == "," else ""
        raise UsageError(
            f"line {number} has {len(row)} fields under a header of {width}, so it is unclear "
            f"which is the loss. {hint or 'Give each row one field for each name'}."
        )


def _possible_headers(index: int, line: str, selection: Selection) -> Iterator[Header]:
    text = without_ci_prefix(line)
    hints = ["loss", "step", "iter", "value", *words(selection.column or "").split()[:1]]
    lowered = text.casefold()
    if not any(hint in lowered for hint in hints) or _LOG_LINE.search(lowered):
        return
    for separator in _SEPARATORS:
        names = _names(_split_one(text.lstrip("# "), separator))
        if any(parse_number(name) for name in names) or (len(names) == 1 and separator != ";"):
            continue  # a lone column is read with ";", which lets it hold decimal commas
        fields = find_fields(names, selection)
        if fields.losses or fields.step is not None:
            yield Header(index, separator, text != line, fields)


def _has_numbers_below(header: Header, below: Sequence[str]) -> bool:
    is_plain = header.fields.step is not None and header.separator not in (_ALIGNED, _SPACES)
    if not any(_is_row(header, line) for line in below[:_LINES_BELOW_HEADER]):
        return False
    # A log's prose can look like a loose header by chance, so such a header needs more evidence.
    return is_plain or 3 * sum(_is_row(header, line) for line in below) >= 2 * len(below)


def _is_row(header: Header, line: str) -> bool:
    fields = header.fields
    row = _split_one(without_ci_prefix(line) if header.has_ci_prefix else line, header.separator)
    if header.separator in (_ALIGNED, _SPACES) and len(row) != len(fields.names):
        return False
    keys = fields.losses if fields.step is None else [fields.step]
    has_fields = len(row) >= min(2, len(fields.names))
    return has_fields and any(key < len(row) and parse_number(row[key]) for key in keys)


def _names(row: Sequence[str]) -> tuple[str, ...]:
    width = max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)
    return tuple(cell.strip() for cell in row[:width])


def _split_one(line: str, separator: str) -> list[str]:
    try:
        return next(_split([line], separator), [])
    except csv.Error:
        return []


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator in (_ALIGNED, _SPACES):
        return (re.split(separator, line.strip()) for line in lines)
    stripped = (line.rstrip(" \n") + "\n" for line in lines)
    return csv.reader(stripped, delimiter=separator, skipinitialspace=True, strict=True)
