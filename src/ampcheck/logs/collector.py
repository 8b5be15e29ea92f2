"""Chooses the loss among a log's values by name, and its step by how the counters behave."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable

from ampcheck.errors import UsageError
from ampcheck.logs.curve import Curve, Notices
from ampcheck.logs.names import Match, Selection, words
from ampcheck.logs.series import LossSeries, Position, UnnumberedSeries
from ampcheck.logs.values import COUNT, parse_step

_MAX_NAMES = 30
_BATCH = 300  # values are added in batches, from which the step counter is chosen
_FIELD = re.compile(rf"(?<![\w/.])(?=([a-z][a-z_/]{{0,40}}(?: [a-z_]{{1,20}})?){COUNT})")
_STEP_WORD = re.compile(r"step|iter|update|batch|\bit\b")
_OTHER_UNIT = re.compile(r"loss|time|epoch|token|sample|size|rank|\b(?:ms|secs?|seconds|ep)\b")


class Collector:
    """Keeps a series for each name that could be the loss. `finish` chooses the best."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self.column = selection, selection.column
        self.notices = Notices()
        self._series: dict[tuple[int, str], LossSeries] = {}
        self._other_names: dict[str, None] = {}
        self._latest = Position(0)
        self._nan_step: Position | None = None
        self.unsure_counter = ""  # a step that was guessed among several counters, or has no name
        self._pending: list[tuple[str, Match | None, object, Position]] = []
        self._counter, self._previous = "", list[Position]()

    def add(self, name: str, match: Match | None, value: object, place: Position) -> None:
        """Add a value. Without a `match`, add a step that has a NaN gradient norm and no loss."""
        self._pending.append((name, match, value, place))
        if len(self._pending) >= _BATCH:
            self._flush()

    def _flush(self) -> None:
        mark = "," if any("," in str(value) for _, _, value, _ in self._pending) else "."
        if not (self._counter or self.selection.step or self.selection.pattern):
            best = min((match for _, match, _, _ in self._pending if match is not None), default=0)
            places = self._previous + [p for _, match, _, p in self._pending if match == best]
            numbered = [place for place in places if place.step is not None]
            self._counter = _better_counter(numbered or places, mark, is_start=not self._previous)
            self._previous = (numbered or places)[-1:]
        for name, match, value, place in self._pending:
            if self._counter:
                step = _whole_numbers(place, mark).get(self._counter)
                place = place._replace(step=step, counter=self._counter, total=None)
            if match is not None:
                self._add_value(name, match, value, place)
            elif place.step is not None:  # its loss may still follow on the next line
                self._resolve_nan_step(place)
                self._nan_step = place if place.step != self._latest.step else None
        self._pending.clear()

    def _add_value(self, name: str, match: Match, value: object, place: Position) -> None:
        if self._nan_step and match <= min(self._series, default=(match, name))[0]:
            self._resolve_nan_step(place)
        priority: int = match
        if place.step is None:  # a plain "loss" with no step still beats a guess; nothing else does
            priority = Match.GUESS + (match or -1)
        else:
            self._latest = place
        if (series := self._series.get(key := (priority, name))) is None:
            if len(self._series) >= _MAX_NAMES:
                if priority >= (worst := max(self._series))[0]:
                    return
                del self._series[worst]
            kind = UnnumberedSeries if place.step is None else LossSeries
            is_guess = match == Match.GUESS and not self.column
            series = self._series[key] = kind(self.selection, is_guess)
        series.add(value, place)

    def _resolve_nan_step(self, following: Position) -> None:
        """Add a NaN for a step that had a NaN gradient norm, unless its loss now follows."""
        place, self._nan_step = self._nan_step, None
        if place and place.step != following.step:
            self.notices.add("nan", f"line {place.line}: a NaN and no loss, so the loss is NaN")
            if self._series and (best := min(self._series))[0] != Match.GUESS - 1:
                self._series[best].add(math.nan, place)
            else:
                self._add_value(self.column or "loss", Match.LIKELY, math.nan, place)

    def note_other_names(self, names: Iterable[str]) -> None:
        """Remember names that are not the loss, to offer them if none is."""
        if len(self._other_names) < _MAX_NAMES:
            self._other_names.update(dict.fromkeys(filter(None, names)))

    def finish(self) -> Curve | None:
        self._flush()
        if counter := self._counter or self.unsure_counter:
            self.notices.add("counter", f"{counter!r} is taken as the step; --step names another")
        self._resolve_nan_step(Position(0))
        filled = sorted(key for key, series in self._series.items() if series.count)
        if not filled:
            return None
        (priority, name), chosen = filled[0], self._series[filled[0]]
        if chosen.is_guess and min(self._series)[0] < priority:
            return None  # another loss must not replace an empty one
        if len(tied := [key[1] for key in filled if key[0] == priority]) > 1:
            raise UsageError(
                f"several names could be the loss: {listed(tied)}. Choose one with --column."
            )
        if chosen.is_guess:
            self.notices.add("guess", f"{name!r} is taken as the loss; --column chooses another")
        for key in filled[1:]:
            other = self._series[key]
            same_ends = (other.first_line, other.last_line) == (chosen.first_line, chosen.last_line)
            if not other.is_guess and not (same_ends and other.count <= chosen.count):
                self._mention_left_out(key[1], other, chosen)
        return self.notices.attach(chosen.finish())

    def _mention_left_out(self, name: str, other: LossSeries, chosen: LossSeries) -> None:
        what = f"{name!r} with no step" if isinstance(other, UnnumberedSeries) else repr(name)
        message = f"line {other.first_line}: {what} is left out ({other.count} in all)"
        if other.not_finite_line:
            message += f", and is not finite on line {other.not_finite_line}"
        is_ambiguous = bool(other.not_finite_line) or other.count > chosen.count
        self.notices.add(what, f"{message}; --column or --pattern says what to read", is_ambiguous)

    def why_empty(self) -> str:
        if self._series:
            return f"{min(self._series)[1]!r} has no values. Export it again."
        wanted = f"values named {self.column!r}" if self.column else "training loss"
        names = f" The names in it are {listed(self._other_names)}." if self._other_names else ""
        return (
            f"no {wanted} found.{names} Name the loss with --column, or describe its lines with "
            r"--pattern, such as 'it (?P<step>\d+) cost (?P<loss>\S+)'."
        )


def _better_counter(places: list[Position], mark: str, is_start: bool) -> str:
    """Return a field that keeps rising where the step, as guessed by name, does not, or ""."""
    rises, falls = _moves([parse_step(place.step, mark) or 0 for place in places])
    if not falls and (rises or not is_start):
        return ""
    is_unnumbered = any(place.step is None and place.bar is None for place in places)
    records, candidates = [_whole_numbers(place, mark) for place in places], []
    for name in {name for record in records for name in record}:
        values = [record[name] for record in records if name in record]
        up, down = _moves(values)
        is_better = up >= max(rises, 1) and (down < falls or not rises)
        is_step = _STEP_WORD.search(words(name)) or (is_unnumbered and _is_regular(values))
        if is_better and is_step and len(values) >= 0.75 * len(places):
            # Of two such counters, the smaller counts optimizer steps and the other micro-batches.
            candidates.append((down, max(values), len(name), name))
    return min(candidates)[-1] if candidates else ""


def _whole_numbers(place: Position, decimal_mark: str) -> dict[str, int]:
    fields = place.record
    if isinstance(fields, str):
        fields = {name: value for name, value, _ in reversed(_FIELD.findall(fields))}
    names = [name for name in fields if not _OTHER_UNIT.search(words(name))]
    return {n: step for n in names if (step := parse_step(fields[n], decimal_mark)) is not None}


def _moves(values: list[int]) -> tuple[int, int]:
    """Count the rises and the falls. A list that only falls is taken as sorted newest first."""
    signs = Counter((b > a) - (b < a) for a, b in itertools.pairwise(values))
    return (signs[1], signs[-1]) if signs[1] or signs[-1] < 2 else (signs[-1], 0)


def _is_regular(values: list[int]) -> bool:
    """Whether most of the changes between neighbours are of one size."""
    gaps = Counter(b - a for a, b in itertools.pairwise(values) if a != b)
    return max(gaps.values(), default=0) > max(1, gaps.total() / 2)


def listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.120}" for name in names]
    return ", ".join(shown[:_MAX_NAMES]) + (", ..." if len(shown) > _MAX_NAMES else "")
