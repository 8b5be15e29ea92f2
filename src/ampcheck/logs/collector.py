"""Gathers every quantity that could be the loss, and chooses one at the end of the file."""

import math
from collections.abc import Iterable

from ampcheck.errors import UsageError
from ampcheck.logs.curve import Curve
from ampcheck.logs.names import Match, Selection
from ampcheck.logs.series import Place, Series, UnnumberedSeries
from ampcheck.logs.timeline import Notices

_MOST_NAMES = 30


class Collector:
    def __init__(self, selection: Selection) -> None:
        self.selection, self.column = selection, selection.column
        self.notices = Notices()
        self._series: dict[tuple[int, str], Series] = {}
        self._passed_over: dict[str, None] = {}
        self._latest = Place(0)
        self._vanished: Place | None = None

    def add(self, name: str, match: Match, value: object, place: Place) -> None:
        if self._vanished and match <= min(self._series, default=(match, name))[0]:
            self._settle_vanished(place)
        standing: int = match
        if place.step is None:  # a plain "loss" with no step still beats a guess; nothing else does
            standing = Match.GUESS + (match or -1)
        else:
            self._latest = place
        if (series := self._series.get(key := (standing, name))) is None:
            if len(self._series) >= _MOST_NAMES:
                if standing >= (worst := max(self._series))[0]:
                    return
                del self._series[worst]
            kind = UnnumberedSeries if place.step is None else Series
            is_guess = match == Match.GUESS and not self.column
            series = self._series[key] = kind(self.selection, is_guess)
        series.add(value, place)

    def add_vanished(self, place: Place) -> None:
        """A step that has a NaN and no loss. Its loss may yet stand on the next line."""
        self._settle_vanished(place)
        if place.step is not None and place.step != self._latest.step:
            self._vanished = place

    def _settle_vanished(self, following: Place) -> None:
        place, self._vanished = self._vanished, None
        if place and place.step != following.step:
            self.notices.add("nan", f"line {place.line}: a NaN and no loss, so the loss is NaN")
            if self._series and (best := min(self._series))[0] != Match.GUESS - 1:
                self._series[best].add(math.nan, place)
            else:
                self.add(self.column or "loss", Match.LIKELY, math.nan, place)

    def pass_over(self, names: Iterable[str]) -> None:
        """Remember names that are not the loss, to offer them if none is."""
        if len(self._passed_over) < _MOST_NAMES:
            self._passed_over.update(dict.fromkeys(filter(None, names)))

    def finish(self) -> Curve | None:
        self._settle_vanished(Place(0))
        filled = sorted(key for key, series in self._series.items() if series.count)
        if not filled:
            return None
        (standing, name), chosen = filled[0], self._series[filled[0]]
        if chosen.is_guess and min(self._series)[0] < standing:
            return None  # another loss must not stand in for an empty one
        if len(rivals := [key[1] for key in filled if key[0] == standing]) > 1:
            raise UsageError(
                f"several names could be the loss: {listed(rivals)}. Choose one with --column."
            )
        if chosen.is_guess:
            self.notices.add("guess", f"{name!r} is taken as the loss; --column chooses another")
        for key in filled[1:]:
            other = self._series[key]
            same_ends = (other.first_line, other.last_line) == (chosen.first_line, chosen.last_line)
            if not other.is_guess and not (same_ends and other.count <= chosen.count):
                self._mention_left_out(key[1], other, chosen)
        return self.notices.attach(chosen.finish())

    def _mention_left_out(self, name: str, other: Series, chosen: Series) -> None:
        what = f"{name!r}{' with no step' * isinstance(other, UnnumberedSeries)}"
        message = f"line {other.first_line}: {what} is left out ({other.count} in all)"
        if other.not_finite_line:
            message += f", and is not finite on line {other.not_finite_line}"
        is_doubt = bool(other.not_finite_line) or other.count > chosen.count
        self.notices.add(what, f"{message}; --column or --pattern says what to read", is_doubt)

    def why_empty(self) -> str:
        if self._series:
            return f"{min(self._series)[1]!r} has no values. Export it again."
        wanted = f"values named {self.column!r}" if self.column else "training loss"
        names = f" The names in it are {listed(self._passed_over)}." if self._passed_over else ""
        return (
            f"no {wanted} found.{names} Name the loss with --column, or describe its lines with "
            r"--pattern, such as 'it (?P<step>\d+) cost (?P<loss>\S+)'."
        )


def listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.120}" for name in names]
    return ", ".join(shown[:_MOST_NAMES]) + ", ..." * (len(shown) > _MOST_NAMES)
